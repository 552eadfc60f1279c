"""LeRobot's two language columns, whose rows are lists of messages. In the stream, such a list is its JSON text."""

import json
from typing import Any

import numpy as np

from ...core.files import import_optional
from ..text import require_utf8

LANGUAGE_FIELDS = {  # LeRobot knows these columns by their names.
    "language_persistent": ("role", "content", "style", "timestamp", "camera", "tool_calls"),
    "language_events": ("role", "content", "style", "camera", "tool_calls"),
}
_NEEDED_FIELDS = ("role", "timestamp")


def language_to_texts(column: Any) -> np.ndarray:
    texts = [json.dumps(messages or [], ensure_ascii=False) for messages in column.to_pylist()]
    return np.fromiter(texts, object, len(texts))


def language_from_texts(name: str, texts: list[str]) -> Any:
    """Returns the Arrow column. A field that a message lacks is null."""
    pa, fields = import_optional("pyarrow", "lerobot"), LANGUAGE_FIELDS[name]
    types = {"timestamp": pa.float32(), "tool_calls": pa.list_(pa.string())}
    message_type = pa.struct([(field, types.get(field, pa.string())) for field in fields])
    require_utf8(name, texts)
    try:
        messages = {text: _messages(text, fields) for text in set(texts)}
        return pa.array([messages[text] for text in texts], pa.list_(message_type))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(
            f"LeRobot needs each row of {name!r} to be a JSON list of messages, with the fields {list(fields)} "
            f"({error}); give '[]' for none, or keep other text under another key"
        ) from None


def _messages(text: str, fields: tuple[str, ...]) -> list[dict[str, Any]]:
    messages = json.loads(text)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError(f"one is {text!r:.60}")
    for message in messages:
        if others := sorted(set(message).difference(fields)):
            raise ValueError(f"one has {others}")
        if missing := [field for field in _NEEDED_FIELDS if field in fields and message.get(field) is None]:
            raise ValueError(f"one lacks {missing}")
        if (calls := message.get("tool_calls")) is not None:  # LeRobot stores each as JSON text.
            if not isinstance(calls, list):
                raise ValueError("one's tool_calls are no list")
            message["tool_calls"] = [call if isinstance(call, str) else json.dumps(call) for call in calls]
    return messages
