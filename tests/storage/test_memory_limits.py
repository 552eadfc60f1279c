"""The limits of the control groups by which SLURM, systemd and Docker kill a process."""

import pytest

from fastrl_buffers.storage.allocators import cgroup_limits


@pytest.mark.parametrize(
    ("memberships", "mount", "name"),
    [("0::/slurm/job", "", "memory.max"), ("3:cpu:/other\n4:memory:/slurm/job", "memory", "memory.limit_in_bytes")],
)
def test_the_limits_of_a_group_and_its_parents_are_found(tmp_path, memberships, mount, name):
    for group, limit in {"slurm/job": "max", "slurm": "700", "": "900", "other": "5"}.items():
        (tmp_path / mount / group).mkdir(parents=True, exist_ok=True)
        (tmp_path / mount / group / name).write_text(f"{limit}\n")
    assert cgroup_limits(memberships, tmp_path) == [700, 900]
