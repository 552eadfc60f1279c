"""Checkpoints: a graph, its buffers and the user's extras, as JSON and plain arrays."""
