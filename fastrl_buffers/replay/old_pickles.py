"""Reads the pickles of buffers that earlier releases made, and turns them into the plain states of today.

Version 1 pickled the attributes of private classes. Each of those now loads as a `Record`, and is only read from.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ..core.layout import Layout
from ..core.leaves import Field, Key
from ..kernels import lanes
from ..storage.serials import batches_of, slot_views

State = dict[str, Any]
_BATCH_BYTES = 1 << 24  # Of the rows that are converted at once.


class Record:
    """Stands for an object of a class that is gone. It holds the attributes, and the `arguments` of its constructor."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> Self:
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    @classmethod
    def attach(cls, path: Path) -> Self:
        """The folder of a buffer with `memmap_dir` was pickled as a call to this method."""
        return cls(path)


_GONE = {  # The names in version 1 that no longer exist, by module.
    "_layout": ["Field", "Layout"],
    "_tables": ["PackedTable", "TensorTable"],
    "_windows": ["StepLog"],
    "steps": ["StepLog", "StepReader"],
    "stages.merger": ["StepMerger", "first_last"],
    "replay.arena": ["Folder", "Ram"],
    "replay.pooled": ["PooledTable", "_Pool"],
    "replay.ring": ["Settings"],
    "replay.samplers": ["Draws", "_TreeDraws"],
}
_MOVED = {  # The modules by which versions 1 to 3 name a class that is still there, and where it is now.
    "replay.position_samplers": ("replay.samplers", ["Recent", "Sampler"]),
    "replay.online_queue": ("replay.samplers", ["OnlineQueue"]),
    "datasets.lerobot.as_buffer": ("datasets.as_buffer", ["DatasetBuffer", "DatasetRows"]),
}


def restore_old_names() -> None:
    """Lets a plain `pickle.load` find the classes that old pickles name. Call it once the package is imported."""
    for name, classes in _GONE.items():
        vars(_module(name)).update(dict.fromkeys(classes, Record))
    for name, (home, classes) in _MOVED.items():
        vars(_module(name)).update({cls: getattr(_module(home), cls) for cls in classes})


def _module(name: str) -> ModuleType:
    path = f"{__name__.split('.')[0]}.{name}"
    return sys.modules.setdefault(path, ModuleType(path))


# Samplers and units

_ARGUMENTS = {  # For each class, the attribute that held each argument up to version 3.
    "Uniform": {"replacement": "_replacement"},
    "Prioritized": {"alpha": "_alpha", "beta": "_beta", "eps": "_eps", "normalize": "_normalize"},
    "Recent": {"window": "_window"},
    "OnlineQueue": {"fallback": "_fallback"},
    "Sequences": {"length": "_length", "burn_in": "_burn_in", "cross_episodes": "_cross"},
    "Episodes": {"min_length": "_least"},
    "NStep": {"n": "_n", "gamma": "_gamma", "bootstrap_terminal": "_bootstrap"},
    "Offsets": {"offsets": "_offsets", "pad": "_pad"},
    "Hindsight": {"strategy": "_strategy", "ratio": "_ratio"},
}


def upgrade_part(kind: str, attributes: State) -> State:
    """Turns the old attributes of a built-in sampler or unit into its arguments. Any others stay as they are."""
    names = _ARGUMENTS.get(kind)
    if names is None or "_fb_pickled" in attributes or not attributes.keys() >= set(names.values()):
        return attributes
    others = dict(attributes)
    arguments = {argument: others.pop(name) for argument, name in names.items()}
    if kind == "Sequences":
        arguments |= zip(("length", "stride", "pad", "prioritize_ends"), others.pop("_rule"))
    if kind == "Hindsight":
        arguments |= {f"compute_{key}": function for key, function in others.pop("_functions").items()}
        arguments["compute_terminated"] = arguments.get("compute_terminated") or False  # It kept the stored flags.
        arguments["length"] = None if others.pop("_start") is None else others.pop("_least")
    state = {"arguments": arguments, "first_arguments": others.pop("_first_arguments", {}), "settings": {}}
    return others | {"_fb_pickled": state}


# ReplayBuffer


def upgrade_buffer(attributes: State) -> State:
    """Turns what version 1 pickled of a ReplayBuffer into version 2. Any later version is returned as it is."""
    if "_arena" not in attributes or "_settings" not in attributes:
        return attributes
    others = dict(attributes)
    ring, arena = others.pop("_ring"), others.pop("_arena")
    folder = arena.arguments[0] if arena.arguments else None
    names = "capacity", "sampler", "unit", "optimize_memory", "frame_axis", "storage_device"
    state = dict(zip(names, others.pop("_settings").arguments)) | {
        "version": 2,
        "device": others.pop("_device"),
        "seed": None,
        "freeze_when_full": others.pop("_freeze"),
        "memmap_dir": None if folder is None else folder.parent,
        "folder": None if folder is None else str(folder),
        "closed": others.pop("_closed"),
        "rng": others.pop("_rng").bit_generator.state,
        "contents": None if ring is None else _contents_of(vars(ring)),
    }
    for name in ("_capacity", "_process", "_remove", "_counters"):
        del others[name]
    return others | {"_fb_pickled": state}


def upgrade_encoding(encoding: Any, source: Any) -> Any:
    """Earlier releases stored no checksum of a dataset's rows, so theirs are taken to be those of the `source`."""
    if source is not None and encoding and "dataset" in encoding and "checksum" not in encoding:
        return {**encoding, "checksum": source.checksum}
    return encoding


def _contents_of(ring: State) -> State:
    table, draws = ring["table"], vars(ring["draws"])
    oldest, written, *rest = table.counters.tolist()
    oldest = max(oldest, written - ring["capacity"])
    was_interrupted = any(rest[:1])

    by_row: State = {"counts": None}  # Counts that cannot be trusted are worked out from the rows.
    highest = 0.0
    if "_tree" in draws:
        _, _, priorities, counts, _, capacity = draws["_tree"]
        highest = draws["_highest"].item()
        if len(priorities):
            by_row["priorities"] = np.concatenate(slot_views(priorities[:capacity], oldest, written))
            by_row["priorities"][max(0, draws["_known"].item() - oldest) :] = max(1.0, highest)  # Not in the tree yet.
        if len(counts) and not was_interrupted:
            by_row["counts"] = np.concatenate(slot_views(counts, oldest, written))

    layout = Layout({key: Field(*field.arguments) for key, field in table.layout.fields.items()})
    batches = batches_of(oldest, written, 1 + _BATCH_BYTES // max(1, layout.width))
    return {
        "oldest": oldest,
        "written": written,
        "layout": layout.to_json(),
        "user_keys": len(ring["layout"].fields),
        "encoding": None,
        "segments": [{"start": a, "stop": b, "blobs": [_OldRows(table, layout, a, b)]} for a, b in batches],
        "by_row": by_row,
        "state": {"reader": _reader_state(ring["_reader"]), "cleared": ring["_cleared"], "highest": highest},
    }


def _reader_state(reader: Record) -> State:
    return {name: vars(reader)[f"_{name}"] for name in ("newest", "next_obs", "disturbed")}


class _OldRows(NamedTuple):
    """Some rows of an old table, as a blob of packed rows. Pooled frames are spelled out only while it is read."""

    table: Any
    layout: Layout
    start: int
    stop: int

    def read(self) -> np.ndarray:
        slots = np.arange(self.start, self.stop) % self.table.capacity
        return np.hstack([_column_bytes(self.table, key, slots) for key in self.layout.keys]).reshape(-1)

    def read_into(self, targets: Sequence[np.ndarray]) -> None:
        ends = np.cumsum([target.nbytes for target in targets])
        for target, part in zip(targets, np.split(self.read(), ends)):
            target.reshape(-1).view(np.uint8)[:] = part


def _column_bytes(table: Any, key: Key, slots: np.ndarray) -> np.ndarray:
    """Returns the uint8 `[rows, bytes]` of one key of an old table, of any of the three kinds."""
    attributes, field = vars(table), Field(*table.layout.fields[key].arguments)
    if "_columns" in attributes:
        leaf = attributes["_columns"][key][torch.from_numpy(slots)].cpu()
        return leaf.reshape(-1).view(torch.uint8).numpy().reshape(len(slots), field.nbytes)
    if "data" in attributes:
        return table.data[slots, table.layout.offsets[key] : table.layout.offsets[key] + field.nbytes]
    stored = _column_bytes(table.numbered, key, slots)
    if key not in attributes["_pools"]:
        return stored
    pool = vars(attributes["_pools"][key])
    frames = pool["_frames"][np.ascontiguousarray(stored).view(np.int32)].view(np.uint8)
    frames = frames.reshape(len(slots), *pool["_shape"], field.dtype.itemsize)
    return np.moveaxis(frames, 1, pool["_axis"] + 1).reshape(len(slots), field.nbytes)


# The buffer for Stable-Baselines3


def upgrade_sb3_buffer(attributes: State) -> State:
    """Turns what version 1 pickled of SB3's buffer into version 2. Any later version is returned as it is."""
    if "_inbox" not in attributes or "_staged" not in attributes:
        return attributes
    others = dict(attributes)
    merger, episode, step, fields = (others.pop(name) for name in ("_merger", "_episode", "_step", "_fields"))
    last_marks = np.zeros(others["n_envs"], lanes.MARK)  # The old state has the ids of each env's next row.
    last_marks["terminated"] = step == 0
    last_marks["episode_id"] = episode - (step == 0)
    last_marks["step_id"] = np.maximum(step - 1, 0)
    state = {
        "version": 2,
        "rows": others.pop("_buffer"),
        "observations": [(key, shape, dtype) for _, key, shape, dtype in fields],
        "action": ("action", (others["action_dim"],), others.pop("_action_dtype")),
        "num_envs": others["n_envs"],
        "n_steps": 1 if merger is None else vars(merger)["_n"],
        "gamma": None if merger is None else vars(merger)["_gamma"],
        "merger": None if merger is None else _merger_state(vars(merger)),
        "staged": others.pop("_staged"),
        "last_marks": last_marks,
        "last_next_obs": [
            np.asarray(seen, dtype).reshape(-1, *shape)
            for seen, (_, _, shape, dtype) in zip(others.pop("_seen"), fields)
        ],
    }
    del others["_inbox"]
    return others | {"_fb_pickled": state}


def _merger_state(merger: State) -> State:
    """Returns the `state_dict()` of an old StepMerger, which listed the rows of its log that wait in windows."""
    logged = (merger["_log"] and merger["_log"].arguments[2]) or {}
    waiting = {
        key: leaf[np.append(merger["_pending"], np.arange(merger["_seen"], len(leaf)))] for key, leaf in logged.items()
    }
    ages = waiting["step_id"].numpy() if waiting else np.empty(0, np.int64)
    return {"source": {"source": None}, "reader": _reader_state(merger["_reader"]), "waiting": waiting, "ages": ages}
