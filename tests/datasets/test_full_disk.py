"""A disk that fills at any point of a write gives an OSError, and leaves nothing."""

import errno
import gc
import multiprocessing
import resource
from functools import partial

import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers.datasets.minari import storing
from fastrl_buffers.datasets.minari.storing import GuardedFile
from tests.support.datasets import WRITERS, assert_same, varied

ALL_WRITERS = {name: write for name, (write, _) in WRITERS.items()}
ALL_WRITERS["h264"] = partial(fb.write_lerobot, fps=30, task="try", video="h264")


def noise():
    frames, time = torch.randint(256, (61, 32, 32, 3), dtype=torch.uint8), torch.arange(60)
    flags = {"terminated": time % 6 == 5, "truncated": time < 0}
    return [{"obs": frames[:-1], "next_obs": frames[1:], "action": time, "reward": time / 1} | flags]


def in_a_fork(work, *arguments):
    process = multiprocessing.Process(target=work, args=arguments, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0


def limit_files_to(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def fail_at_each_size(write, steps, folder, sizes):
    gc.freeze()
    for size in sizes:
        limit_files_to(size)
        try:
            with pytest.raises(OSError, match=f"{folder}/set was not written .* make room") as caught:
                write(steps, folder / "set")
        finally:
            limit_files_to(resource.RLIM_INFINITY)
        assert (caught.value.errno, list(folder.iterdir())) == (errno.EFBIG, [])
    gc.collect()
    write(steps, folder / "set")


@pytest.mark.long
@pytest.mark.parametrize("write", ALL_WRITERS.values(), ids=ALL_WRITERS)
def test_a_writer_raises_on_a_full_disk_and_can_write_again(write, tmp_path):
    steps = noise()
    largest = max(file.stat().st_size for file in write(steps, tmp_path / "all").rglob("*"))
    (folder := tmp_path / "full").mkdir()
    in_a_fork(fail_at_each_size, write, steps, folder, [0, 100, *range(3000, largest, largest // 5), largest - 1])


def test_hdf5_is_written_in_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(storing, "BATCH_BYTES", 100_000)
    assert_same(fb.read_minari(fb.write_minari([varied()], tmp_path / "set")), varied())


def write_past_the_limit(path):
    limit_files_to(4)
    file = GuardedFile(path)
    file.write(b"abc")
    file.write(b"defg")
    file.seek(2)
    file.write(b"CD")
    file.seek(1)
    assert (file.read(7), file.seek(0, 2)) == (b"bCDefg\0", 7)
    with pytest.raises(OSError, match="too large"), file:
        pass


def test_a_guarded_file_reads_back_what_it_could_not_write(tmp_path):
    (tmp_path / "file").touch()
    in_a_fork(write_past_the_limit, tmp_path / "file")
