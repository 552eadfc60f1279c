"""One algorithm a file: `python -m fastrl_buffers.examples.ppo --help`. Scripts to copy, not an API."""
