"""The foundations of the package: the base stage, the stream's keys, row layouts, settings and argument checks."""

from . import ragged_functions  # noqa: F401 (a Ragged needs the handlers that it adds)
