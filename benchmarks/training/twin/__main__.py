"""The twin's whole run on the CPU, from a file of `whole_run.py`."""

import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.training.twin.network import Backend
from benchmarks.training.twin.run import run

accuracy = run(dict(np.load(sys.argv[1])), Backend(), Path(sys.argv[1]).parent)
print(f"The twin's accuracy, with PyTorch {torch.__version__}: {accuracy:.1f}.")
