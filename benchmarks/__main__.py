"""`make bench`. It exits with 1 if a floor or ceiling is broken. `python -m benchmarks peers` runs one part."""

import importlib
import logging
import sys

import torch
import torchrl  # noqa: F401 - It sets up its logger when it is imported.

from .harness import Table

# The last two start JAX's threads, after which a fork is unsafe.
PARTS = (
    "footprint",
    "calls",
    "composed",
    "wide",
    "pixels",
    "compression",
    "ragged",
    "reading",
    "million",
    "collect",
    "simulator",
    "streaming",
    "saving",
    "datasets",
    "aloha",
    "growth",
    "scaling",
    "signals",
    "seeing",
    "peers",
    "replay",
)

torch.set_num_threads(1)
logging.getLogger("torchrl").setLevel(logging.ERROR)
for part in sys.argv[1:] or PARTS:
    importlib.import_module(f"{__package__}.{part}").main()
sys.exit(Table.failed)
