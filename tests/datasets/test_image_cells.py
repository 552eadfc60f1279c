"""Single images are read from a parquet file's pages, and equal those that Arrow reads."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers.core.files import Folder
from fastrl_buffers.datasets.lerobot.episode_files import EpisodeFiles
from fastrl_buffers.datasets.lerobot.image_cells import ImageCells
from fastrl_buffers.kernels.snappy import find_blocks
from tests.support.lerobot import DATA, moving


def cells_of_all_kinds():
    """Some are noise, some compress well, some span several blocks, and some are there twice."""
    rng = np.random.default_rng(0)
    sizes = [1, 3, 65_532, 200_000, *rng.integers(1, 30_000, 36)]
    cells = [rng.integers(0, rng.choice([1, 2, 256]), size, np.uint8).tobytes() for size in sizes]
    return [*cells, cells[3], cells[-1], *cells[:5]]


@pytest.mark.parametrize("compression", ["snappy", "none"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"row_group_size": 7, "write_page_checksum": True},
        {"write_batch_size": 3, "dictionary_pagesize_limit": 300_000, "data_page_size": 50_000},
        {"use_dictionary": False, "data_page_version": "2.0", "write_batch_size": 2, "data_page_size": 1},
    ],
)
def test_each_cell_is_what_was_written(compression, options, tmp_path):
    cells = cells_of_all_kinds()
    table = pa.table({"index": range(len(cells)), "a.b": [{"bytes": cell, "path": "x.png"} for cell in cells]})
    pq.write_table(table, tmp_path / "file", compression=compression, **options)
    reader = ImageCells(Folder(tmp_path, "file", False))
    for row in reversed(range(len(cells))):
        assert reader.read("file", "a.b", row) == (tmp_path / "file", cells[row])


def test_a_stream_whose_blocks_refer_to_one_another_is_not_cut():
    literal = bytes([61 << 2, 255, 255]) + bytes(1 << 16)
    for stream, stands_alone in [(literal + bytes([0, 7, 1, 1]), True), (literal + bytes([0, 7, 1, 2]), False)]:
        assert len(pa.decompress(bytes([0x85, 0x80, 4]) + stream, (1 << 16) + 5, "snappy")) == (1 << 16) + 5
        assert find_blocks(np.frombuffer(stream, np.uint8), 0, np.empty(3, np.int64)) == stands_alone


@pytest.mark.parametrize(
    ("options", "is_read_alone"),
    [
        ({"row_group_size": 10}, True),
        ({"compression": "zstd"}, False),
        ({"use_dictionary": False, "column_encoding": {"observation.images.image.bytes": "DELTA_BYTE_ARRAY"}}, False),
    ],
)
def test_a_buffer_reads_no_whole_episode_unless_it_must(options, is_read_alone, tmp_path, monkeypatch):
    root = fb.write_lerobot(moving(), tmp_path, 5, "x", video=False)
    pq.write_table(pq.read_table(root / DATA), root / DATA, **options)
    episodes, table = [], EpisodeFiles.table
    monkeypatch.setattr(EpisodeFiles, "table", lambda *args: episodes.append(args[1]) or table(*args))
    rows = fb.read_lerobot(root, [2, 1]).as_buffer()[:]
    for key in ("obs", "next_obs"):
        assert torch.equal(rows[key], torch.cat([moving()[key][50:], moving()[key][25:50]]))
    assert episodes == ([] if is_read_alone else [2, 1])


@pytest.mark.parametrize("compression", ["snappy", "none"])
def test_a_file_that_is_damaged_or_removed_in_mid_training_is_named(compression, tmp_path):
    file = fb.write_lerobot(moving(), tmp_path, 5, "x", video=False) / DATA
    pq.write_table(pq.read_table(file), file, compression=compression)
    buffer = fb.read_lerobot(tmp_path).as_buffer()
    file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(ValueError, match=r"file-000\.parquet: its image of .* in row 30 is damaged"):
        buffer[30:31]
    file.unlink()
    with pytest.raises(FileNotFoundError, match=r"file-000\.parquet"):
        buffer[30:31]
