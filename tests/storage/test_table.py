"""Every kind of table keeps the Table protocol. The reference is a list of all rows that were ever appended."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrl_buffers.core.layout import Layout
from fastrl_buffers.storage.allocators import Ram
from fastrl_buffers.storage.deduplicated import DeduplicatedTable
from fastrl_buffers.storage.factory import absorb_any
from fastrl_buffers.storage.memmap import MappedFiles
from fastrl_buffers.storage.packed import JournaledTable, PackedTable
from fastrl_buffers.storage.pool_choice import FrameOptions
from fastrl_buffers.storage.serials import Counters
from fastrl_buffers.storage.table import Segment
from fastrl_buffers.storage.tensors import ColumnTable, TensorTable

CAPACITY = 7


def leaves_of(values):
    """One row for each value. Its frames recur in its neighbours' rows, as in a frame stack."""
    values = torch.tensor(values, dtype=torch.int64)
    frames = (values[:, None] + torch.arange(3)).to(torch.uint8)[:, :, None, None].repeat(1, 1, 33, 35)
    return {"obs": frames, "next_obs": frames + 1, ("info", "value"): values, "reward": values.bfloat16()}


LAYOUT = Layout.of(leaves_of([0]))
TABLES = {
    "packed": lambda counters, folder: PackedTable(LAYOUT, CAPACITY, counters),
    "tensors": lambda counters, folder: TensorTable(LAYOUT, CAPACITY, counters),
    "columns": lambda counters, folder: ColumnTable(LAYOUT, CAPACITY, counters, Ram()),
    "journaled": lambda counters, folder: JournaledTable(LAYOUT, CAPACITY, counters, MappedFiles(folder, folder)),
    "deduplicated": lambda counters, folder: DeduplicatedTable(LAYOUT, CAPACITY, counters, Ram(), FrameOptions(True)),
    "compressed": lambda counters, folder: DeduplicatedTable(
        LAYOUT, CAPACITY, counters, Ram(), FrameOptions(compress=True)
    ),
}


def new_table(kind, first_serial=0):
    counters = Counters.new()
    counters.oldest = counters.written = first_serial
    with tempfile.TemporaryDirectory() as folder:  # The mapped arrays outlive their files.
        return TABLES[kind](counters, Path(folder))


class Bytes:
    def __init__(self, arrays):
        self.data = np.concatenate(arrays).reshape(-1).view(np.uint8)

    def read(self):
        return self.data.copy()

    def read_into(self, targets):
        parts = np.split(self.data, np.cumsum([target.nbytes for target in targets]))
        for target, part in zip(targets, parts):
            target.reshape(-1).view(np.uint8)[:] = part


def assert_holds(table, values):
    oldest = max(0, len(values) - CAPACITY)
    assert table.counters.serial_range(CAPACITY) == (oldest, len(values))
    torch.testing.assert_close(table.read(np.arange(oldest, len(values))), leaves_of(values[oldest:]))


@pytest.mark.parametrize("kind", TABLES)
@settings(max_examples=25)
@given(appends=st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=9), min_size=1, max_size=5), data=st.data())
def test_a_table_holds_the_newest_rows_through_appends_writes_and_repairs(kind, appends, data):
    table, values = new_table(kind), []
    for new_values in appends:
        table.append(LAYOUT.check(leaves_of(new_values), len(new_values)))
        values += new_values
        assert_holds(table, values)

        serial = data.draw(st.integers(max(0, len(values) - CAPACITY), len(values) - 1))
        values[serial] = data.draw(st.integers(0, 9))
        table.write(np.array([serial]), LAYOUT.check(leaves_of([values[serial]]), 1))
        if data.draw(st.booleans()):
            table.repair()
        assert_holds(table, values)


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_reads_some_keys_in_the_shape_of_the_serial_numbers(kind):
    table = new_table(kind)
    table.append(LAYOUT.check(leaves_of(range(10)), 10))
    leaves = table.read(np.array([[9, 3], [4, 4]]), LAYOUT.select(["next_obs", ("info", "value")]))
    assert list(leaves) == ["next_obs", ("info", "value")]
    assert leaves["info", "value"].tolist() == [[9, 3], [4, 4]]
    assert leaves["next_obs"][:, :, 2, 0, 0].tolist() == [[12, 6], [7, 7]]
    assert 0 < table.nbytes <= 2 * CAPACITY * LAYOUT.width


@pytest.mark.parametrize("target", TABLES)
@pytest.mark.parametrize("source", TABLES)
def test_any_table_absorbs_what_any_other_exports(source, target):
    table, values = new_table(source), list(range(12))

    def export(start, first, stop):
        return Segment(start, first, stop, [Bytes(arrays) for arrays in table.export(start, stop)])

    table.append(LAYOUT.check(leaves_of(values[:9]), 9))
    segments = [export(2, 5, 9)]  # The next append drops the rows before 5.
    table.append(LAYOUT.check(leaves_of(values[9:]), 3))
    segments.append(export(9, 9, 12))

    copy = new_table(target, first_serial=5)
    absorb_any(copy, LAYOUT, table.encoding, segments)
    assert_holds(copy, values)
    copy.append(LAYOUT.check(leaves_of([50, 51]), 2))
    assert_holds(copy, [*values, 50, 51])


@pytest.mark.parametrize("kind", TABLES)
def test_a_signal_handler_that_reads_in_the_middle_of_a_write_gets_whole_rows(kind):
    table, seen = new_table(kind), set()
    table.append(LAYOUT.check(leaves_of([1]), 1))
    new_row = LAYOUT.check(leaves_of([5]), 1)

    def read_at_each_line(frame, event, argument):
        if frame.f_code.co_name in ("write", "repair"):
            leaves = table.read(np.array([0]))
            seen.add((leaves["obs"][0, 0, 0, 0].item(), leaves["reward"].item()))
            return read_at_each_line

    sys.settrace(read_at_each_line)
    try:
        table.write(np.array([0]), new_row)
    finally:
        sys.settrace(None)
    assert seen == {(1, 1), (5, 5)}
