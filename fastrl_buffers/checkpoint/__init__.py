"""Checkpoints of a graph, its buffers and the user's `extra`, stored as JSON and plain arrays, without pickle."""
