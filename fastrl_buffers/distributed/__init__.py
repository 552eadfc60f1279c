"""Actors that collect steps, and replay buffers split into shards, on Ray. Ray is imported on first use."""
