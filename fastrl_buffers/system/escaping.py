"""Escaping control characters, so that a file's text or name cannot send commands to the terminal that shows it."""

from collections.abc import Iterator
from contextlib import contextmanager


def escaped(text: str) -> str:
    """Returns the text with each unprintable character written as `repr` writes it."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def escaped_lines(text: str) -> str:
    """Returns the text with each unprintable character escaped, except for line breaks."""
    return "\n".join(map(escaped, text.split("\n")))


@contextmanager
def errors_escaped() -> Iterator[None]:
    """Escapes the message of any error that leaves the block, and of its causes, which a traceback also shows."""
    try:
        yield
    except Exception as error:
        _escape_chain(error, set())
        raise


def _escape_chain(error: BaseException, seen: set[int]) -> None:
    """Escapes an error and its causes in place. `seen` holds the ids of the errors visited, since causes may loop."""
    seen.add(id(error))
    if _is_unsafe(error):
        error.args = tuple(escaped_lines(part) if isinstance(part, str) else part for part in error.args)
    if _is_unsafe(error) and type(error).__module__ == "builtins" and isinstance(error, OSError) and error.strerror:
        error.strerror = escaped_lines(error.strerror)
    cause = error.__cause__ if error.__suppress_context__ else error.__context__
    if cause is not None and id(cause) not in seen:
        _escape_chain(cause, seen)
        if _is_unsafe(cause):  # It does not build its message from `args`, so it is dropped from the traceback.
            error.__cause__ = None


def _is_unsafe(error: BaseException) -> bool:
    return not str(error).replace("\n", "").isprintable()
