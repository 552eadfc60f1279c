"""What `fastrl-buffers info` tells of a checkpoint."""

from pathlib import Path
from typing import Any

from ..core.files import reading
from ..core.layout import Layout
from .buffer_entry import given_layout
from .buffer_saver import every_buffer
from .folder import FORMAT, VERSION, manifests, opened


def _call(part: dict[str, Any]) -> str:
    return f"{part['kind']}({', '.join(f'{name}={value}' for name, value in part.items() if name != 'kind')})"


def describe(path: Path) -> list[tuple[str, Any]]:
    """Names with their facts, or with the layout of a buffer's rows."""
    with opened(path) as checkpoint, reading(checkpoint.file):
        content, file = checkpoint.content, checkpoint.file
        size = file.stat().st_size + sum(size for size, _ in checkpoint.files.values())
        facts: list[tuple[str, str | Layout]] = [("format", f"{FORMAT} {VERSION}"), ("manifest", file.name)]
        facts += [("saved", content["saved"]), ("bytes", f"{size:,}")]
        if others := [each.name for each in manifests(file.parent).values() if each != file]:
            facts += [("also kept", ", ".join(others))]
        if content["stages"]:
            facts += [("stages", " -> ".join(stage["kind"] for stage in content["stages"]))]
        if (extra := content["extra"]) is not None:
            facts += [("extra", ", ".join(extra) if isinstance(extra, dict) and "$" not in extra else "one value")]
        for i, saved in enumerate(every_buffer(content)):
            settings = saved["settings"]
            parts = ", ".join(_call(settings[name]) for name in ("sampler", "unit") if settings[name])
            facts += [
                (f"buffer {i}", f"{saved['written'] - saved['oldest']:,} of {settings['capacity']:,} rows, {parts}")
            ]
            facts += [("", given_layout(saved))] if saved["layout"] else []
    return facts
