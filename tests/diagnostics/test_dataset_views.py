"""`view_episode` and the cards, for datasets' readers and the buffers that are made of them."""

import io
import re

import numpy as np
import pytest
import torch
from PIL import Image

import fastrl_buffers as fb
from tests.support.datasets import SAMPLES, samples, tagged, writers
from tests.support.graphs import same
from tests.support.views import HOSTILE, Page

JOINTS = ["shoulder", HOSTILE]


class Recordings(fb.Dataset):
    """Each step of episode n has the reward n, the task n // 2, and a top camera of the grey 10 n."""

    def __init__(self, count=6, **options):
        super().__init__("recordings", [3] * count, **options)
        self.tasks, self.read = {n: f"job {n}" for n in range(count)}, []

    def read_episode(self, number):
        self.read.append(number)
        top, wrist = (np.full((3, 8, 10, 3), grey, np.uint8) for grey in (10 * number % 256, 200))
        return {
            "obs": {"state": np.array([[0.0, 5], [1, 3], [4, 4]]), "images": {"top": top, "wrist": wrist}},
            "action": np.array([[4.0, 0], [0, 1], [2, 2]]),
            "reward": np.full(3, number),
            "task_index": np.full(3, number // 2),
        }


def pictures(view, media_type="image/png"):
    return [np.asarray(Image.open(io.BytesIO(data))) for data in Page(view).images(media_type)]


def greys(view):
    return [int(picture[0, 0, 0]) for picture in pictures(view)]


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    names = {"features": {"observation.state": {"names": [JOINTS]}, "action": {"names": {"motors": JOINTS}}}}
    return fb.write_lerobot(Recordings(), tmp_path_factory.mktemp("views") / "robot", 10, metadata=names)


@writers
def test_a_reader_shows_the_episode_of_that_number_and_stays_where_it_is(write, read, tmp_path):
    path = write(Recordings(), tmp_path / "robot-v0")
    reader = read(path, [5, 1, 3, 4]).without([1])
    items = [next(reader)]
    for number in (3, 4, None):
        view, number = fb.view_episode(reader, episode=number), number or 5
        assert repr(view).startswith(f"robot-v0, episode {number}: 3 steps, with the rewards summing to {3 * number}\n")
        assert sorted(greys(view)) == [10 * number] * 3 + [200] * 3
    same(items + list(reader), list(read(path, [5, 3, 4])))


def test_only_that_episode_is_read_and_its_task_and_cameras_are_named():
    reader = Recordings()
    view = fb.view_episode(reader, episode=4, max_steps=2)
    assert reader.read == [4]
    assert repr(view).endswith("the first 2 are shown, with the rewards summing to 8\ntask at first: job 2")
    assert "obs/images/top|obs/images/wrist|task|job 2|step_id|1|" in Page(view).text
    assert greys(view) == [40, 200, 40, 200]


def test_an_intervention_is_charted():
    (steps,) = tagged(1)
    before = fb.view_episode(steps)._repr_html_()
    after = fb.view_episode(steps.set(("info", "intervened"), torch.tensor([False, True, False])))._repr_html_()
    assert "info/intervened" in after
    assert after.count("data-cursor=") == before.count("data-cursor=") + 1


def test_arrays_are_shown_by_their_own_numbers():
    flat = {"observations": np.arange(6.0), "actions": np.zeros(6), "rewards": np.arange(6), "timeouts": [0, 1] * 3}
    assert repr(fb.view_episode(fb.read_arrays(flat).without([0]), episode=1)).endswith("summing to 5")


def test_a_buffer_never_shows_an_episode_under_the_number_of_another(robot):
    reader = fb.read_lerobot(robot).without([1])
    buffer = reader.as_buffer(fb.Offsets({"action": range(2)}))
    by_number, by_id = fb.view_episode(buffer, episode=3), fb.view_episode(buffer, episode_id=3)
    assert (repr(by_number).split(":")[0], greys(by_number)[0]) == ("robot, episode 3", 30)
    assert (repr(by_id).split(":")[0], greys(by_id)[0]) == ("robot, episode 4, read as lane -1, episode_id 3", 40)

    filled = fb.view_episode(fb.fill(reader), episode_id=3)
    assert greys(filled)[0] == 40
    for text in (repr(filled), Page(filled).text):
        assert re.search(r"episode_id 3.*view its reader", text, re.DOTALL)
        assert "episode 3" not in text
        assert "job 2" in text


def test_a_choice_that_could_mean_another_episode_is_refused(robot):
    reader = fb.read_lerobot(robot).without([3])
    for steps, options, message in (
        (reader, {"episode": 3}, "episode=3 is not among this reader's, which are 0 to 2, 4, 5"),
        (reader, {"episode_id": 3}, r"view_episode\(reader, episode=3\)"),
        (reader, {"env_id": 3}, r"view_episode\(reader, episode=3\)"),
        (reader.as_buffer(), {"episode": 2, "episode_id": 2}, "leave out env_id and episode_id"),
        (fb.fill(reader), {"episode": 2}, "pass the dataset's reader"),
        (reader.without(reader.episodes), {}, "without episodes"),
    ):
        with pytest.raises(ValueError, match=message):
            fb.view_episode(steps, **options)


def test_cameras_are_chosen_as_the_card_spells_them():
    reader = Recordings()
    assert "|obs/images/wrist|uint8" in Page(reader).text
    for key in ("obs/images/wrist", ("obs", "images", "wrist"), ["obs/images/wrist"]):
        assert greys(fb.view_episode(reader, key=key)) == [200] * 3
    assert greys(fb.view_episode(reader, episode=1, key=["obs/images/wrist", "obs/images/top"])) == [200, 10] * 3
    with pytest.raises(ValueError, match=r"key='top' is no image.*'obs/images/top'"):
        fb.view_episode(reader, key="top")


def test_each_joint_has_a_chart_of_its_state_and_its_action_under_its_name(robot):
    page = Page(fb.view_episode(fb.read_lerobot(robot)))
    assert page.chart_titles == ["reward", *JOINTS]
    assert not [tag for tag, attributes in page.tags if tag == "script" or "onerror" in attributes]
    heights = np.array([page.drawn(series, chart=2)[:, 1] for series in (0, 1)])
    assert np.allclose(5 * (heights - heights.min()) / np.ptp(heights), [[5, 3, 4], [0, 1, 2]], atol=0.02)
    unnamed = ["reward", "obs/state[0]", "obs/state[1]", "action[0]", "action[1]"]
    assert Page(fb.view_episode(Recordings())).chart_titles == unnamed


def test_frames_that_hardly_compress_are_made_to_fit_and_depth_is_not_all_white():
    noise = torch.randint(256, (80, 120, 160, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    depth = torch.tensor([1000.0, 2000]).repeat(80, 6, 4)
    flat = {"observations": {"noise": noise, "depth": depth}, "actions": np.zeros(80), "timeouts": np.arange(80) == 79}
    view = fb.view_episode(fb.read_arrays(flat))
    assert len(view._repr_html_()) < 3e6
    assert len(pictures(view, "image/jpeg")) == 80
    assert pictures(view)[0][0, :2].tolist() == [127, 255]


@samples
@pytest.mark.long
def test_a_real_robots_episode_is_under_5_mb():
    view = fb.view_episode(fb.read_lerobot(SAMPLES / "lerobot/g1_v2.1", [29, 30]), episode=30)
    page = Page(view)
    assert len(view._repr_html_().encode()) < 5e6
    assert len(page.images("image/jpeg")) == 277
    assert "|task|Pick up the yellow bottle on the table.|" in page.text
    assert page.chart_titles[1::25] == ["kLeftShoulderPitch", "kRightHandThumbRotation"]


def test_a_card_lists_the_episodes_and_tasks_that_its_reader_holds(robot):
    text = Page(fb.read_lerobot(robot).without([2, 3])).text
    assert "|episodes|4|numbers|0, 1, 4, 5|rows|12|fps|10|task 0|job 0|task 2|job 2|emitted|" in text


def test_the_card_of_a_large_reader_reads_a_sample_and_says_so():
    reader = Recordings(1000, episodes=range(0, 1000, 2), keys=[("obs", "state")])
    text = Page(reader).text
    assert "|numbers|0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, …, 998|" in text
    assert re.search(r"\|task 0\|job 0\|task 3\|job 3\|.*\|tasks\|(\d+) in a sample of \1 of its episodes;", text)
    assert len(reader.read) < 200
