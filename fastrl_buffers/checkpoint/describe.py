"""The description of a checkpoint that `fastrl-buffers info` prints."""

from pathlib import Path
from typing import Any

from ..core.files import reading
from ..core.layout import Layout
from .buffer_entry import user_layout
from .buffer_saver import every_buffer
from .folder import FORMAT, manifests, opened

_NO_ARGUMENTS = ("kind", "class", "has_state_dict", "has_compute_terminated", "keeps", "hooks", "starts", "start_step")


def describe(path: Path) -> list[tuple[str, str | Layout]]:
    """Returns the lines to print, as pairs of a label and a text. Each buffer's line is followed by its row layout."""
    with opened(path) as checkpoint, reading(checkpoint.file):
        content = checkpoint.content
        manifest = checkpoint.file
        total_bytes = manifest.stat().st_size + sum(size for size, _ in checkpoint.files.values())
        lines: list[tuple[str, str | Layout]] = [
            ("format", f"{FORMAT} {checkpoint.version}"),
            ("manifest", manifest.name),
            ("saved", content["saved"]),
            ("bytes", f"{total_bytes:,}"),
        ]
        others = [other.name for other in manifests(manifest.parent).values() if other != manifest]
        if others:
            lines.append(("also kept", ", ".join(others)))
        if content["stages"]:
            lines.append(("stages", " -> ".join(stage["kind"] for stage in content["stages"])))
        extra = content["extra"]
        if extra is not None:
            is_plain_dict = isinstance(extra, dict) and "$" not in extra
            lines.append(("extra", ", ".join(extra) if is_plain_dict else "one value"))
        for number, entry in enumerate(every_buffer(content)):
            lines.append((f"buffer {number}", _buffer_summary(entry)))
            if entry["layout"]:
                lines.append(("", user_layout(entry)))
    return lines


def _buffer_summary(entry: dict[str, Any]) -> str:
    settings = entry["settings"]
    rows = entry["written"] - entry["oldest"]
    state = entry.get("annealed", {})
    parts = [_as_call(settings[name], state.get(name, {})) for name in ("sampler", "unit") if settings[name]]
    if compress := entry["storage"].get("compress"):
        parts.append(f"compress={compress}")
    return f"{rows:,} of {settings['capacity']:,} rows, {', '.join(parts)}"


def _as_call(entry: dict[str, Any], state: dict[str, Any]) -> str:
    """Writes a saved sampler or unit as the call that builds it, such as `Uniform(replacement=True)`."""
    if entry["kind"] == "OnlineQueue":
        return f"OnlineQueue({_as_call(entry['fallback'], state)})"
    annealed = {name: state[name] for name in ("n", "gamma", "beta", "window") if type(state.get(name)) in (int, float)}
    arguments = {name.removeprefix("argument "): value for name, value in entry.items() if name not in _NO_ARGUMENTS}
    arguments |= annealed
    listed = ", ".join(f"{name}={value}" for name, value in arguments.items())
    return f"{entry.get('class', entry['kind'])}({listed})"
