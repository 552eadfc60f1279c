"""Pipes that transform a stream."""
