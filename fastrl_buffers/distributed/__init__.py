"""Actors and sharded replay on Ray, which is imported on first use."""
