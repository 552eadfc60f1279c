"""The foundations of the package: the base stage, the stream's keys, row layouts, settings and argument checks."""
