"""Brings the content of an older manifest up to what `save` writes now, so that a load knows only one form."""

from typing import Any

from ..replay.old_pickles import upgrade_encoding

_RUN_OF_OLD_VERSIONS = "unnamed"  # Versions 1 and 2 name no run, so all of a folder's count as one.


def upgrade(content: dict[str, Any], version: int) -> None:
    """Changes `content` in place."""
    if version < 3:
        _from_version_2(content)


def pools_of(entry: dict[str, Any], version: int, source: Any) -> Any:
    """Returns how a buffer's rows are encoded. That is not in `upgrade`, since it needs the buffer's `source`."""
    return upgrade_encoding(entry["pools"], source) if version < 4 else entry["pools"]


def _from_version_2(content: dict[str, Any]) -> None:
    """It serves version 1 as well."""
    content["origin"] = {
        "id": "",
        "run": _RUN_OF_OLD_VERSIONS,
        "by_checkpointer": True,
        "replaces": [],
        "keep": None,
        "flaws": None,
    }
    content["mixer_settings"] = [{"kind": "Mixer"} for _ in content["mixers"]]
    content["state"].setdefault("assigned", [{} for _ in content["stages"]])
    for entry in content["buffers"]:
        for part in (entry, *entry.get("shards", ())):
            part.setdefault("tasks", [])
        if "shards" in entry:
            entry.setdefault("sampler", entry["shards"][0]["settings"]["sampler"])
    content["state"] |= {"ended": [False for _ in content["stages"]], "subclasses": []}
    for stage in content["stages"]:  # A stage that follows the stream's discount recorded None, and now leaves it out.
        for name in ("gamma", "bootstrap_terminal"):
            if stage.get(name) is None:
                stage.pop(name, None)
