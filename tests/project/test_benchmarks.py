"""`make gpu` seldom has a device to run on, so its benchmark's check of equal results also runs here."""

import pytest

from benchmarks import simulator


@pytest.mark.parametrize("widths", [(), (16,)])
def test_the_simulator_benchmark_does_the_same_work_on_both_sides(widths):
    simulator.check(simulator.Agent(widths), "cpu")
