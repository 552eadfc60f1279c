"""Measurements beside the peers: `make bench` and `make learn`. docs/performance.md holds the results."""
