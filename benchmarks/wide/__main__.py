import sys

import torch

from ..harness import Table
from . import main

torch.set_num_threads(1)
main(sys.argv[1:])
sys.exit(Table.failed)
