"""Weights: a learner publishes a model to a folder, and actors load it."""

import copy
import errno
import multiprocessing
import os
import pickle
import random
import resource
import shutil
import signal
import time

import pytest
import torch
from torch import nn

import fastrl_buffers as fb
from fastrl_buffers.system.disk import locked


def model(value=0.0, width=40):
    """Each layer is large enough for a file of its own, and has other numbers than the rest."""
    layers = nn.Sequential(*(nn.Linear(width, 40) for _ in range(6)))
    for place, parameter in enumerate(layers.parameters()):
        nn.init.constant_(parameter, value + place / 16)
    return layers


def same(one, other):
    pairs = zip(one.state_dict().values(), other.state_dict().values(), strict=True)
    return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in pairs)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_versions_count_on_and_the_folder_does_not_grow(tmp_path):
    folder, actor = tmp_path / "run" / "weights", model()
    reader = pickle.loads(pickle.dumps(fb.Weights(folder)))
    assert reader.load_into(actor) == 0
    assert not folder.exists()
    for version in range(1, 5):
        assert fb.Weights(folder).publish(model(version) if version % 2 else model(version).state_dict()) == version
        assert reader.load_into(actor) == version
        assert same(actor, model(version))
        assert len(files(folder)) == 6 + 2
    assert fb.load(None, folder)["published_weights"]["0.bias"][0] == 4 + 1 / 16


def test_each_module_is_loaded_once(tmp_path):
    weights, first, second, loads = fb.Weights(tmp_path / "a"), model(), model(), []
    first.register_load_state_dict_post_hook(lambda *_: loads.append(1))
    weights.publish(model(1))
    assert [weights.load_into(module) for module in (first, first, second, first)] == [1] * 4
    assert len(loads) == 1
    assert same(second, model(1))

    other = fb.Weights(tmp_path / "b")
    assert other.load_into(first) == 0
    other.publish(model(2))
    assert other.load_into(first) == weights.load_into(first) == 1
    assert same(first, model(1))


def test_a_folder_that_is_made_anew(tmp_path):
    weights, actor = fb.Weights(tmp_path / "weights"), model()
    for value in (1, 2, 3):
        assert weights.publish(model(value)) == 1
        assert weights.load_into(actor) == 1
        shutil.rmtree(weights.folder)
        assert weights.load_into(actor) == 1
        assert same(actor, model(value))


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.normalizer, self.norm = fb.Normalizer({"state": (3,)}), nn.BatchNorm1d(3)
        self.encoder, self.decoder = nn.Linear(64, 64), nn.Linear(64, 64)
        self.decoder.weight = self.encoder.weight
        self.notes = {"temperature": random.random()}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_a_normalizer_bfloat16_tied_weights_and_extra_state(tmp_path):
    learner, actor, obs = Agent().bfloat16(), Agent().bfloat16(), {"state": torch.randn(9, 3) + 5}
    learner.normalizer.update(obs)
    weights = fb.Weights(tmp_path)
    weights.publish(learner)
    with torch.inference_mode():
        weights.load_into(actor)
    assert torch.equal(actor.normalizer["state"].mean, learner.normalizer["state"].mean)
    assert torch.equal(actor.encoder.weight, learner.encoder.weight)
    assert actor.decoder.weight is actor.encoder.weight
    assert actor.notes == learner.notes
    assert len(list(tmp_path.glob("data/*"))) == 1


def test_wrapped_and_lazy_modules(tmp_path):
    def partly_compiled(layers):
        layers[2] = torch.compile(layers[2], backend="eager")
        return layers

    # DataParallel names its keys as DistributedDataParallel does, and needs no process group.
    wrappers = [lambda layers: layers, partly_compiled, lambda x: torch.compile(nn.DataParallel(x), backend="eager")]
    weights = fb.Weights(tmp_path)
    for value, wrap in enumerate(wrappers, 1):
        weights.publish(wrap(model(value)).state_dict())
        for actor in [*(each(model()) for each in wrappers), nn.Sequential(*(nn.LazyLinear(40) for _ in range(6)))]:
            assert weights.load_into(actor) == value
            assert same(actor, model(value))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layers: layers.append(nn.Linear(1, 1)), "'6.weight' is missing in"),
        (lambda layers: layers.pop(5), r"'5.weight' is of the shape \[40, 40\] in .* but missing"),
        (lambda layers: layers.__setitem__(5, nn.Linear(3, 40)), r"'5.weight' .* but of the shape \[40, 3\]"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(tmp_path, change, message):
    weights, actor = fb.Weights(tmp_path), model()
    weights.publish(model(1))
    change(actor)
    before = copy.deepcopy(actor)
    for _ in range(2):
        with pytest.raises(ValueError, match=message) as caught:
            weights.load_into(actor)
        assert str(tmp_path) in str(caught.value)
    assert same(actor, before)


@pytest.mark.parametrize("saved", [[], fb.ReplayBuffer(4)])
def test_other_checkpoints_are_left_alone(tmp_path, saved):
    fb.save(saved, tmp_path, extra=model(1).state_dict())
    before = files(tmp_path)
    with pytest.raises(FileExistsError, match="a folder of its own"):
        fb.Weights(tmp_path).publish(model(2))
    with pytest.raises(ValueError, match="a folder of its own"):
        fb.Weights(tmp_path).load_into(model())
    assert files(tmp_path) == before


def test_bad_arguments_and_damage(tmp_path):
    weights, actor = fb.Weights(tmp_path), model()
    with pytest.raises(TypeError, match="a module or a state dict"):
        weights.publish([1])
    with pytest.raises(TypeError, match="not method"):
        weights.load_into(actor.forward)
    weights.publish(model(1))
    manifest, data = tmp_path / "checkpoint-000001.json", next(tmp_path.glob("data/*"))
    with pytest.raises(NotADirectoryError):
        fb.Weights(manifest)
    data.write_bytes(bytes(data.stat().st_size))
    with pytest.raises(ValueError, match=data.name):
        weights.load_into(actor)
    assert same(actor, model())
    assert weights.publish(model(1)) == weights.load_into(actor) == 2
    manifest.write_text("{")
    with pytest.raises(ValueError, match=r"000001\.json: it is damaged"):
        weights.publish(model(2))


def test_a_full_disk_keeps_the_version_before(tmp_path):
    weights, actor = fb.Weights(tmp_path), model()
    weights.publish(model(1))
    before, limits = files(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot take the checkpoint") as caught:
            weights.publish(model(2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert files(tmp_path) == before
    assert weights.load_into(actor) == 1
    assert weights.publish(model(2)) == 2


def test_a_version_that_is_being_read_stays_for_that_long(tmp_path):
    weights = fb.Weights(tmp_path)
    weights.publish(model(1))
    with locked(tmp_path / "checkpoint-000001.json", shared=True):  # As a slow reader holds it.
        assert [weights.publish(model(value)) for value in (2, 3, 4)] == [2, 3, 4]
        assert len(files(tmp_path)) == 2 * 7 + 1
        assert fb.load(None, tmp_path / "checkpoint-000001.json")["published_weights"]["0.weight"][0, 0] == 1
    weights.publish(model(5))
    assert len(files(tmp_path)) == 7 + 1


def publish_for_ever(folder):
    torch.set_num_threads(1)
    weights = fb.Weights(folder)
    version = weights.load_into(model())
    while True:
        version = weights.publish(model(version + 1))


@pytest.mark.long
def test_a_reader_beside_a_publisher_that_is_stopped_and_killed(tmp_path):
    weights, rng, versions = fb.Weights(tmp_path), random.Random(0), [0]

    def read():
        versions.append(weights.load_into(actor := model()))
        assert same(actor, model(versions[-1]))

    for _ in range(20):
        publisher = multiprocessing.get_context("fork").Process(target=publish_for_ever, args=(tmp_path,))
        publisher.start()
        try:
            wanted = versions[-1] + 3
            while versions[-1] < wanted:
                assert publisher.is_alive()
                read()
            time.sleep(rng.uniform(0, 0.02))
            os.kill(publisher.pid, signal.SIGSTOP)  # Mostly it then holds the folder's lock.
            read()
        finally:
            publisher.kill()
            publisher.join()
        read()
    assert versions == sorted(versions)
    assert weights.publish(model()) == versions[-1] + 1
    assert len(files(tmp_path)) == 7 + 1
