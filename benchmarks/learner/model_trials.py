"""The tiny model folder and the deliveries that `model_kills.py` and `model_bit_flips.py` use."""

import os
from pathlib import Path
from typing import Any

from ocl_jax.learner import Learner
from ocl_jax.learner.storage.folder import Folder
from tests.learner.pictures import snapshot, write_classes, write_pile, write_shifted
from tests.tiny_backbones import write_dinov2


def make() -> None:
    """Fills the current folder: `start/model` of three updates, `start/cache`, `new` and `pile`."""
    os.environ["OCL_JAX_CACHE"] = str(Path("start/cache").absolute())
    learner, backbone = Learner("start/model"), write_dinov2(Path("tiny"), 32, depth=1, gain=2)
    # Shifted images leave something for a fine-tuning to gain, or it would be skipped.
    learner.update(write_shifted("first"), backbone=str(backbone))
    learner.update(unlabeled=write_pile("earlier", range(3), seed=1))
    learner.update(write_classes("third", {"owl": 2}, seed=2))
    write_classes("new", {"ant": 3, "cat": 0}, seed=3)
    write_pile("pile", [0, 1, 4, 5], count=10)


def outcome(model: Path) -> tuple[list[dict[str, Any]], list[str]]:
    """The history without its times, and the names of the files.

    The history names each file of arrays by its SHA-256, so equal outcomes have equal weights.
    """
    history = [entry | {"time": ""} for entry in Folder(model).history()]
    return history, sorted(name for name in snapshot(model) if not name.endswith(".writing"))
