"""Raises a KeyboardInterrupt before a chosen line of the package."""

import itertools
import linecache
import sys
from collections import Counter
from pathlib import Path

import fastrl_buffers as fb

PACKAGE = str(Path(fb.__file__).parent)


def interrupted(function, line):
    """Calls it, with a KeyboardInterrupt before that line, counting each at most twice. Says if it got so far."""
    lines, visits = itertools.count(), Counter()

    def trace(frame, event, argument):
        visits[place := (frame.f_code, frame.f_lineno, event)] += 1
        # A real signal cannot come between the end of a `with` block and its release of a global lock.
        is_with = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).lstrip().startswith("with _")
        if event == "line" and not is_with and visits[place] <= 2 and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False
