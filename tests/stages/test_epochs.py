"""Epochs. `tests/replay/test_grid.py` checks its entries under every unit."""

from itertools import islice
from operator import length_hint

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import fastrl_buffers as fb
from tests.support.streams import column


def filled(count):
    buffer = fb.ReplayBuffer(count)
    buffer.add({"x": torch.arange(count), "y": torch.zeros(count)})
    return buffer


def test_each_epoch_has_every_row_in_an_order_of_its_own():
    pipe = fb.Epochs(filled(20), 8, epochs=2, seed=0, keys=["x"])
    batches, epochs = zip(*((batch, pipe.epoch) for batch in pipe))
    assert (epochs, [*map(len, batches)]) == ((0, 0, 0, 1, 1, 1), [8, 8, 4] * 2)
    assert set(batches[0].keys()) == {"x", "index", "weight"}
    pipe.reset()
    orders = [column(batches[:3], "x"), column(batches[3:], "x"), column(list(pipe)[:3], "x")]
    assert all(sorted(order) == list(range(20)) for order in orders)
    assert len({*map(tuple, orders), tuple(range(20))}) == 4
    assert column(fb.Epochs(filled(20), 8, seed=0), "x") == orders[0]
    assert [*map(len, islice(fb.Epochs(filled(20), 8, epochs=None, drop_last=True), 50))] == [8] * 50


@given(st.integers(1, 40), st.integers(1, 7), st.integers(1, 5))
def test_ranks_get_equal_shares_that_overlap_only_to_even_them_out(count, batch_size, ranks):
    buffer = filled(count)
    shares = [list(fb.Epochs(buffer, batch_size, seed=3, rank=rank, world_size=ranks)) for rank in range(ranks)]
    assert len({tuple(map(len, share)) for share in shares}) == 1
    given = [x for share in shares for x in column(share, "x")]
    assert set(given) == set(range(count))
    assert len(given) - count < ranks


def mixed(sizes, ratios, batch_size, **options):
    return fb.Epochs(fb.Mixer([*map(filled, sizes)], ratios), batch_size, seed=1, **options)


@given(st.lists(st.integers(1, 12), min_size=2, max_size=2), st.integers(1, 7), st.integers(1, 3))
def test_ranks_over_a_mixer_keep_its_ratios_and_use_up_a_buffer_before_it_starts_again(sizes, batch_size, ranks):
    pipes = [mixed([*sizes, 5], [3, 1, 0], batch_size, epochs=2, rank=rank, world_size=ranks) for rank in range(ranks)]
    steps, drawn = list(zip(*pipes, strict=True)), [torch.zeros(size) for size in sizes]
    assert len(steps) == len(pipes[0])
    for batches in steps:
        assert all(abs((batch["source"] == 0).sum() - 0.75 * len(batch)) < 1 for batch in batches)
        together = torch.cat(batches)
        for source, counts in enumerate(drawn):
            counts += together["x"][together["source"] == source].bincount(minlength=len(counts))
            assert counts.max() - counts.min() <= 1
    assert sum(map(sum, drawn)) == 2 * ranks * -(-sum(sizes) // ranks)


def test_any_ranks_checkpoint_of_a_mixer_resumes_all_in_mid_epoch(tmp_path):
    def ranks():
        return [mixed([17, 4], [2, 1], 3, epochs=3, rank=rank, world_size=2) for rank in range(2)]

    running = ranks()
    for pipe in running:
        assert len(list(islice(pipe, 6))) == 6
    fb.save(running[0], tmp_path)
    for pipe, resumed in zip(running, ranks()):
        fb.load(resumed, tmp_path)
        assert [batch["index"].tolist() for batch in resumed] == [batch["index"].tolist() for batch in pipe] != []


@given(st.integers(7, 30), st.integers(1, 3), st.integers(1, 3), st.integers(1, 2), st.booleans())
def test_len_counts_the_batches_of_a_loop(count, batch_size, epochs, ranks, drop_last):
    pipe = fb.Epochs(filled(count), batch_size, epochs=epochs, drop_last=drop_last, seed=0, rank=0, world_size=ranks)
    assert len(pipe) == sum(1 for _ in pipe) == len(list(pipe))


def test_an_endless_one_has_no_len_and_any_is_true():
    endless, empty = fb.Epochs(filled(3), 2, epochs=None), fb.Epochs(fb.ReplayBuffer(3), 2)
    with pytest.raises(TypeError, match="epochs=None never ends"):
        len(endless)
    assert (bool(endless), bool(empty), length_hint(endless, 7), len(empty)) == (True, True, 7, 0)


def test_rows_that_leave_are_skipped_and_new_ones_wait_for_the_next_epoch():
    pipe = fb.Epochs(buffer := filled(10), 1, epochs=2, seed=0)
    first = next(pipe)["x"].item()
    buffer.add({"x": torch.arange(10, 15), "y": torch.zeros(5)})
    rest = [(pipe.epoch, batch["x"].item()) for batch in pipe]
    assert sorted(rest) == [(0, x) for x in range(5, 10) if x != first] + [(1, x) for x in range(5, 15)]


@pytest.mark.parametrize("seed", [0, None])
def test_a_data_loaders_workers_share_out_the_batches(seed):
    pipe = fb.Epochs(filled(50), 4, seed=seed).as_datapipe()
    loader = DataLoader(pipe, batch_size=None, collate_fn=lambda batch: batch, num_workers=2, timeout=120)
    first, second = column(loader, "x"), column(loader, "x")
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: fb.Epochs([], 2), TypeError, "buffer must be"),
        (lambda: fb.Epochs(filled(3), 2, world_size=2), ValueError, "needs a seed"),
        (lambda: fb.Epochs(filled(3), 2, seed=0, rank=2, world_size=2), ValueError, "rank"),
        (lambda: fb.Epochs(filled(3), 4, drop_last=True, epochs=None), ValueError, "drop_last leaves no batch"),
        (lambda: fb.Epochs(fb.ReplayBuffer(3), 2, epochs=None), ValueError, "add rows first"),
        (lambda: fb.Epochs(filled(3), 2, keys=["z"]), ValueError, "'z'"),
    ],
)
def test_wrong_arguments_are_named(build, error, message):
    with pytest.raises(error, match=message):
        next(build())
