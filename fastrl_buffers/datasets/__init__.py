"""Readers and writers of datasets, and `fill`, which loads one into a buffer.

Each format has a folder with a `reader.py`, and a `writer.py` if it can be written. To add a format:

1. Subclass `Dataset` from `base_reader.py`, and write `read_episode`, or `_read` if an episode may need pieces.
2. For a writer, take episodes from an `EpisodeSorter`, write them into a `Draft`, and keep what the format has no
   place for in `Notes`.
3. Add it to `detect_format.py`, so that the command finds it.

A format's dependencies are imported on first use.
"""
