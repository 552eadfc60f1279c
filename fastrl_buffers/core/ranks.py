"""This process's place in a `torch.distributed` group, by which ranks keep from repeating each other."""

from torch import distributed


def world_size() -> int:
    """How many ranks the default group has. Without a group it is 1."""
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if world_size() > 1 else 0
