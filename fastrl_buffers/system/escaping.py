"""Text from a file, or a file's name, must not steer the terminal that shows it."""

from collections.abc import Iterator
from contextlib import contextmanager


def escaped(text: str) -> str:
    """The text with each character that is not printable written as in a `repr`."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def escaped_lines(text: str) -> str:
    """As `escaped`, but line breaks stay."""
    return "\n".join(map(escaped, text.split("\n")))


@contextmanager
def errors_escaped() -> Iterator[None]:
    """Escapes the message of an error that leaves the block, and those of its causes, which a traceback shows too."""
    try:
        yield
    except Exception as error:
        _escape_chain(error, set())
        raise


def _escape_chain(error: BaseException, seen: set[int]) -> None:
    seen.add(id(error))
    if _is_raw(error):
        error.args = tuple(escaped_lines(each) if isinstance(each, str) else each for each in error.args)
    if _is_raw(error) and type(error).__module__ == "builtins" and isinstance(error, OSError) and error.strerror:
        error.strerror = escaped_lines(error.strerror)
    cause = error.__cause__ if error.__suppress_context__ else error.__context__
    if cause is not None and id(cause) not in seen:
        _escape_chain(cause, seen)
        if _is_raw(cause):  # It makes its message in a way of its own, so the traceback leaves it out.
            error.__cause__ = None


def _is_raw(error: BaseException) -> bool:
    return not str(error).replace("\n", "").isprintable()
