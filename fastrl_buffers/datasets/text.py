"""Text as the readers and writers hold it, in numpy arrays of `str` objects, and the `task` of each row."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ..core.leaves import Field, Key, RaggedField, as_array
from ..core.ragged import TEXT, Ragged
from ..replay.offsets import Offsets

TEXT_FIELD = RaggedField(TEXT)  # That of a key with one text in each row.


def is_text_field(field: Field | None) -> bool:
    return type(field) is RaggedField and field.kind.is_text


def holds_text(array: np.ndarray) -> bool:
    """Whether the array has strings or bytes, going by its first entry."""
    return array.dtype.kind in "SUT" or (array.size > 0 and isinstance(array.flat[0], str | bytes))


def as_texts(values: Any) -> np.ndarray:
    """Returns strings, or bytes in UTF-8, as an array of `str` objects. The ValueError for others lacks a subject."""
    array = np.array(values, object)
    texts = array.ravel().tolist()
    for place, text in enumerate(texts):
        if not isinstance(text, str | bytes):
            raise ValueError(f"has {text!r:.60} among its text")
        try:
            texts[place] = text.decode() if isinstance(text, bytes) else text
        except UnicodeDecodeError:
            raise ValueError(f"has the bytes {text!r:.60}, which are no UTF-8") from None
    return np.fromiter(texts, object, len(texts)).reshape(array.shape)


def require_utf8(key: Key, texts: Iterable[str]) -> None:
    """Raises for a lone surrogate, which a `str` can hold, and neither Arrow nor HDF5."""
    for text in texts:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"{key!r} has the lone surrogate {text[error.start]!r} in {text!r:.60}, which a dataset cannot hold; "
                "replace it, as text.encode(errors='replace').decode() does"
            ) from None


def names_task(unit: object) -> bool:
    return isinstance(unit, Offsets) and "task" in unit.offsets


def task_of_each_row(task_index: Any, tasks: Mapping[int, str]) -> Tensor:
    indices = as_array("task_index", task_index)
    distinct, places = np.unique(indices, return_inverse=True)
    if unknown := set(distinct.tolist()).difference(tasks):
        raise ValueError(f"'task' needs the text of the task_index {min(unknown)}; add it to the source's tasks")
    return Ragged([tasks[index] for index in distinct.tolist()])[places.reshape(indices.shape)]
