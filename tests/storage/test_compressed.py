"""compress: rows read back as they were, in little memory, and damage is an error."""

import copy
import multiprocessing
import pickle
import resource
from pathlib import Path

import lz4.block
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrl_buffers as fb
from fastrl_buffers.core import private_apis
from fastrl_buffers.kernels import frame_log, patches
from fastrl_buffers.storage import allocators
from tests.support.buffers import add_atari_stacks
from tests.support.grid import assert_equal

fork = multiprocessing.get_context("fork")
codecs = pytest.mark.parametrize("compress", [True, "jpeg"])


def moving_dots(first, count, shape=(40, 40, 3)):
    """Frames of a smooth background, with a dot at a place that tells their number."""
    background = torch.linspace(0, 120, shape[0]).byte().view(-1, *[1] * (len(shape) - 1)).expand(shape)
    frames = background.repeat(count, *[1] * len(shape))
    for i in range(count):
        frames[i, (first + i) % 32 :][:4, (first + i) // 32 % 32 :][:, :4] = 255
    return frames


def steps(first, count):
    frames = moving_dots(first, count + 1)
    return {"obs": frames[:-1], "next_obs": frames[1:], "x": torch.arange(first, first + count)}


def noise(count, shape=(84, 84)):
    return {"obs": torch.randint(256, (count, *shape), dtype=torch.uint8)}


def pool_of(buffer):
    return buffer._fb_internals._ring.table._pools["obs"]


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


@pytest.mark.long
@pytest.mark.parametrize("axis", [0, -1])
def test_real_atari_stacks_read_back_exactly_from_under_a_tenth_of_a_frame_a_row(axis, tmp_path):
    compressed, plain = fb.ReplayBuffer(500, compress=True, frame_axis=axis), fb.ReplayBuffer(500)
    add_atari_stacks("Breakout", axis, compressed, plain)
    fb.save(compressed, tmp_path)
    for each in (compressed, fb.open_buffer(tmp_path), pickle.loads(pickle.dumps(compressed))):
        assert (each[:] == plain[:]).all()
        assert 500 * 100 < each.nbytes < 500 * 700
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.bin")) < 500 * 700


@settings(max_examples=settings().max_examples // 2)
@given(
    st.sampled_from([(1025,), (33, 35), (3, 31, 37), (37, 31, 3), (2, 20, 20, 3), (2, 20_001)]),
    st.sampled_from([torch.uint8, torch.bool, torch.uint16, torch.bfloat16, torch.float64]),
    st.sampled_from([0, -1, None]),
    st.integers(1, 12),
    st.lists(st.tuples(st.integers(0, 15), st.sampled_from([0, 0.01, 1])), min_size=1, max_size=6),
)
def test_agrees_with_a_plain_buffer(shape, dtype, axis, capacity, adds):
    compressed, plain = fb.ReplayBuffer(capacity, compress=True, frame_axis=axis), fb.ReplayBuffer(capacity)
    for count, density in adds:
        leaves = (torch.randint(256, (count + 2, *shape)) * (torch.rand(count + 2, *shape) < density)).to(dtype)
        for buffer in (compressed, plain):
            index = buffer.add({"obs": {"a": leaves[:-2]}, "next_obs": {"a": leaves[2:]}, "depth": leaves[1:-1]})
            if count:
                buffer.update(index[-1:], {"obs": {"a": leaves[-1:]}})
        assert_equal(compressed[:], plain[:].to_dict())
        compressed = copy.deepcopy(compressed) if count % 2 else compressed


@codecs
@pytest.mark.parametrize("shape", [(84, 84), (1, 32, 32), (96, 96, 3), (19, 18, 3)])
def test_frames_that_do_not_compress_take_at_most_a_twentieth_more(shape, compress):
    buffer, frames = fb.ReplayBuffer(3000, compress=compress), noise(1001, shape)["obs"]
    for _ in range(5):
        frames = frames.roll(1, 1) + 1
        buffer.add({"obs": frames[:-1], "next_obs": frames[1:]})
    assert buffer.nbytes <= 1.05 * 3003 * frames[0].nbytes


@pytest.mark.parametrize("how", ["clear", "smaller frames"])
def test_memory_is_given_back_as_rows_leave(how):
    buffer, blank = fb.ReplayBuffer(8000, compress=True), {"obs": torch.zeros(100, 84, 84, dtype=torch.uint8)}
    for _ in range(80):
        buffer.add(noise(100))
    assert buffer.nbytes > 56e6
    full = resident_megabytes()
    for _ in range(80):
        buffer.clear() if how == "clear" else buffer.add(blank)
    assert buffer.nbytes < 0.2e6
    assert resident_megabytes() < full - 50


def test_a_frame_that_keeps_coming_back_holds_no_old_memory():
    buffer, blank = fb.ReplayBuffer(100, compress=True), torch.zeros(1, 84, 84, dtype=torch.uint8)
    for _ in range(300):
        buffer.add({"obs": torch.cat([blank, noise(9)["obs"]])})
    assert buffer.nbytes < 100 * 84 * 84
    assert len(pool_of(buffer)._slabs) == 1


@codecs
def test_an_add_for_which_memory_has_run_out_changes_nothing(compress, monkeypatch):
    buffer, twin = (fb.ReplayBuffer(400, compress=compress, sampler=fb.Prioritized(), seed=0) for _ in range(2))
    first, large = noise(50, (48, 48, 3)), noise(390, (48, 48, 3))
    buffer.add(first), twin.add(first)
    with monkeypatch.context() as patch:
        patch.setattr(allocators, "_memory_available", lambda: 1e5)
        with pytest.raises(MemoryError, match=r"the compressed frames of 'obs' need .* lower capacity"):
            buffer.add({"obs": large["obs"] // 128 * 255 ^ large["obs"] % 64})
    assert buffer.indices == range(50)
    assert buffer.sample(9)["index"].tolist() == twin.sample(9)["index"].tolist()
    assert buffer.nbytes <= twin.nbytes + 2 * frame_log.PAGE_BYTES
    assert buffer.add(large) == twin.add(large)
    assert (buffer[:] == twin[:]).all()


def test_add_raises_when_the_system_refuses_more_memory():
    def fill_up():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 30_000_000, resource.RLIM_INFINITY))
        with pytest.raises(MemoryError, match="memory has run out"):  # noqa: PT012
            for count in range(1, 20_000):
                buffer.add({"obs": frames[count][None, :7056].view(1, 84, 84)})
        assert len(buffer) == count > 1000
        assert torch.equal(buffer[-1]["obs"].flatten(), frames[count - 1])

    frames = torch.randint(256, (30_000,), dtype=torch.uint8).unfold(0, 7056, 1)
    buffer = fb.ReplayBuffer(20_000, compress=True)
    buffer.add(noise(1))
    buffer.sample(1)  # It loads the kernels.
    (child := fork.Process(target=fill_up)).start()
    child.join()
    assert child.exitcode == 0


@codecs
def test_processes_share_a_compressed_buffer_as_it_grows(compress, tmp_path):
    def act(number):
        for first in range(number * 300, number * 300 + 300, 30):
            buffer.add(steps(first, 30) | {"noise": noise(30)["obs"]})

    with fb.ReplayBuffer(700, compress=compress, memmap_dir=tmp_path) as buffer:
        act(0)
        actors = [fork.Process(target=act, args=(number,)) for number in (1, 2)]
        for actor in actors:
            actor.start()
        while any(actor.is_alive() for actor in actors):
            buffer.sample(4)
        rows = buffer[:]
    assert set(range(300, 900)) < set(rows["x"].tolist())
    error = rows["next_obs"].float() - moving_dots(1, 900)[rows["x"]]
    assert error.abs().max() <= (0 if compress is True else 40)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["HWC", "CHW"])
def test_jpeg_is_close_on_cameras_and_exact_on_other_leaves(order, tmp_path):
    cameras = (moving_dots(0, 21, (96, 128, 3)) // torch.tensor([1, 2, 3]).byte()).permute(order)
    others = {"depth": torch.randint(9999, (21, 40, 40)).to(torch.uint16), "state": torch.randn(21, 7)}
    observed = others | {"front": cameras, "stack": torch.stack([cameras, cameras.flip(0)], 1)}
    buffer = fb.ReplayBuffer(20, compress="jpeg")
    buffer.add(
        {top: {key: leaf[at:][:20] for key, leaf in observed.items()} for at, top in enumerate(["obs", "next_obs"])}
    )
    rows = buffer[:]
    assert_equal(rows["obs"].select(*others), {key: leaf[:20] for key, leaf in others.items()})
    for key in ("front", "stack"):
        assert 0 < (rows["obs", key].float() - observed[key][:20]).abs().mean() < 1
        assert torch.equal(rows["obs", key][1:], rows["next_obs", key][:-1])
    assert buffer.nbytes < 21 * (others["depth"][0].nbytes + cameras[0].nbytes / 5)
    for _ in range(2):  # The bytes are stored as they are, so no frame is encoded twice.
        buffer = fb.open_buffer(fb.save(buffer, tmp_path))
        assert_equal(buffer[:], rows.to_dict())


@codecs
def test_a_large_sample_is_decoded_alike_on_two_threads(compress):
    buffer = fb.ReplayBuffer(300, compress=compress)
    buffer.add({"obs": moving_dots(0, 300, (96, 96, 3))})
    alone = buffer[:]
    torch.set_num_threads(2)
    try:
        assert (buffer[:] == alone).all()
    finally:
        torch.set_num_threads(1)


@codecs
def test_a_damaged_frame_is_named(compress):
    buffer = fb.ReplayBuffer(9, compress=compress)
    buffer.add({"obs": moving_dots(0, 3)})
    pool = pool_of(buffer)
    pool._slabs[0][pool.nbytes - 20] ^= 1
    with pytest.raises(ValueError, match="the data of 'obs' in the row with index 2 is damaged"):
        buffer[:]
    assert buffer[:2].shape == (2,)


def use_damaged(buffer, wanted):
    """Every row is right or refused, and no call leaves the buffer's memory."""
    for index in buffer.indices:
        try:
            row = buffer.read(index, ["obs"])
        except ValueError as error:
            assert "is damaged" in str(error)  # noqa: PT017
        else:
            assert wanted is None or torch.equal(row["obs"], wanted[index]["obs"])
    try:
        copy.deepcopy(buffer)
        buffer.add(steps(0, 70))
        buffer.clear()
    except ValueError as error:
        assert "is damaged" in str(error)  # noqa: PT017


@codecs
@pytest.mark.parametrize("part", ["records", "headers", "addresses", "pages"])
def test_damage_anywhere_gives_an_error_and_no_crash(compress, part):
    rng, numbers = np.random.default_rng(0), [-(2**63), -16, -1, 0, 1, 16, 63, 64, 16_368, 2**20, 2**31, 2**63 - 16]
    for _ in range(15):
        buffer = fb.ReplayBuffer(60, compress=compress)
        buffer.add(steps(0, 60))
        pool, table, wanted = pool_of(buffer), buffer._fb_internals._ring.table, buffer[:]
        addresses = table._number_columns(table._packed.data)["obs"]
        if part == "records":
            pool._slabs[0][rng.integers(pool.nbytes, size=9)] = rng.integers(256, size=9)
        elif part == "headers":
            pool._slabs[0].view(np.int64)[rng.choice(addresses[:, 0], 4) // 8 + [0, 1, 0, 1]] = rng.choice(numbers, 4)
        elif part == "addresses":
            addresses[rng.integers(60, size=9), 0], wanted = rng.choice(numbers, 9), None
        else:
            pool._log[0]["next"][:] = rng.choice(numbers, len(pool._log[0]))
        use_damaged(buffer, wanted)


@codecs
@settings(max_examples=settings().max_examples // 2)
@given(st.binary(max_size=300), st.integers(0, 600))
def test_a_payload_with_a_valid_checksum_is_still_decoded_within_bounds(compress, garbage, kept):
    buffer = fb.ReplayBuffer(1, compress=compress)
    buffer.add(steps(0, 1) | {"next_obs": moving_dots(0, 1)})
    memory = pool_of(buffer)._slabs[0]
    kept = min(kept, int(memory[:4].view(np.uint32)[0]))
    memory[frame_log.HEADER + kept :][: len(garbage)] = np.frombuffer(garbage, np.uint8)
    frame_log.seal(memory, kept + len(garbage), frame_log.NO_KEY, 0)
    use_damaged(buffer, None)


def exported_records(frames):
    """Returns the key frame's number and the payload of each frame's record in a checkpoint's file."""
    buffer = fb.ReplayBuffer(len(frames), compress=True)
    buffer.add({"obs": frames})
    blob, places = pool_of(buffer).export(np.unique(numbers := stored_numbers(buffer)))
    records = []
    while len(blob):
        size, key = int(blob[:4].view(np.uint32)[0]), int(blob[8:16].view(np.int64)[0])
        records.append((key, blob[16 : 16 + size].tobytes()))
        blob = blob[16 + -(-size // 16) * 16 :]
    return records, places[np.searchsorted(np.unique(numbers), numbers)]


def stored_numbers(buffer):
    return buffer._fb_internals._ring.table._packed.read(np.arange(len(buffer)))["obs"].numpy().ravel()


def decoded_as_documented(records, number, size):
    key, payload = records[number]
    if key >= 0 and len(records[key][1]) == size:
        frame, count = bytearray(records[key][1]), len(payload) // 5
        for i, word in enumerate(np.frombuffer(payload, "u1", offset=4 * count).cumsum().tolist()):
            start = min(4 * word, size - 4)
            frame[start : start + 4] = payload[4 * i : 4 * i + 4]
        return "patched", np.frombuffer(frame, np.uint8)
    frame = np.frombuffer(payload if len(payload) == size else lz4.block.decompress(payload, size), np.uint8)
    return ("key", frame) if key < 0 else ("XORed", frame ^ decoded_as_documented(records, key, size)[1])


@pytest.mark.parametrize("side", [40, 41, 731])  # The second is no multiple of a word, and the last has long gaps.
@pytest.mark.parametrize(("scrolls", "kind"), [(False, "patched"), (True, "XORed")])
def test_records_are_as_the_docs_describe_them(side, scrolls, kind):
    picture = np.random.default_rng(0).integers(3, size=(side + 12, 1), dtype=np.uint8).repeat(side, 1)
    picture[:, : side // 2 * (not scrolls)] = np.random.default_rng(1).integers(256, size=(side + 12, 1))
    picture[:, ::7] += np.random.default_rng(2).integers(9, size=picture[:, ::7].shape, dtype=np.uint8) * (not scrolls)
    frames = np.stack([picture[t * scrolls :][:side] for t in range(12)])
    frames[np.arange(12), -1, -1] = 100 + np.arange(12)
    records, places = exported_records(frames[:, None])
    kinds, decoded = zip(*(decoded_as_documented(records, place, side * side) for place in places))
    assert np.array_equal(np.stack(decoded), frames.reshape(12, -1))
    assert kinds.count(kind) > 4
    buffer = fb.ReplayBuffer(12, compress=True)
    buffer.add({"obs": frames[:, None]})
    assert np.array_equal(buffer[:]["obs"][:, 0], frames)


@given(st.binary(max_size=60))
def test_any_patches_stay_inside_their_frame(payload):
    memory = np.zeros(300_000, np.uint8)
    patches.apply_patches(np.frombuffer(bytearray(payload), np.uint8), memory[8:41])
    assert not memory[:8].any()
    assert not memory[41:].any()


def test_lz4s_public_functions_stand_in_where_its_own_are_not_exported(monkeypatch):
    buffer, own = fb.ReplayBuffer(40, compress=True), private_apis.lz4_functions()
    buffer.add(steps(0, 20))
    monkeypatch.setattr(private_apis, "import_module", lambda name: np)  # Its file is no library.
    stand_ins = private_apis.lz4_functions.__wrapped__()
    assert not set(own) & set(stand_ins)
    monkeypatch.setattr("fastrl_buffers.storage.lz4_pool.lz4_functions", lambda: stand_ins)
    buffer.add(steps(20, 20))
    assert_equal(buffer[:], steps(0, 40))
    assert buffer.nbytes < 40 * 400


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="compress must be False, True or 'jpeg', not 'zstd'"):
        fb.ReplayBuffer(9, compress="zstd")
    with pytest.raises(ValueError, match="compress needs storage_device='cpu'"):
        fb.ReplayBuffer(9, compress=True, storage_device="meta")
