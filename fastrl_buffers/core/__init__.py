"""What every other part builds on: the base stage, the stream's keys, row layouts and argument checks."""
