"""`make bench`. It exits with 1 if a target is missed."""

import sys

import torch

from . import footprint, peers
from .harness import Table

torch.set_num_threads(1)
footprint.main()
peers.main()
sys.exit(Table.missed)
