"""The commands that `kills.py` and `bit_flips.py` disturb, and the results that must not change."""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from ocl_jax.data import load_dataset
from ocl_jax.training import orbax_trees

_TINY = [
    "--config.model.width=4",
    "--config.model.blocks=1",
    "--config.data.first_tasks=3",
    "--config.checkpoint_seconds=0",
]
# It needs the digits as a file, so that it uses the data cache.
ONLINE = [
    "--config=configs/openacl.py:custom",
    *_TINY,
    "--config.method.epochs=2",
    "--config.method.memory_size=80",
    "--config.method.num_proxies=10",
]
OFFLINE = ["--config=configs/cil_qud.py", *_TINY, "--config.method.epochs=3"]
# Two trials, and then the winner with two seeds.
SWEEP = [
    "--config=configs/online.py:er",
    *_TINY,
    "--config.method.epochs=2",
    "--tune.method.learning_rate=0.001,0.05",
    "--seeds=0,1",
]


def quick_compiler(cache: Path) -> dict[str, str]:
    """The environment in which a command compiles quickly, and keeps every program in `cache`."""
    return os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def write_digits(path: Path) -> None:
    """Saves the digits as an `.npz` file, which a run reads through the data cache."""
    digits = load_dataset("digits")
    train, test = digits.train, digits.test
    np.savez(
        path, x_train=train.images, y_train=train.labels, x_test=test.images, y_test=test.labels
    )


def checkpoints(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    paths = [p for p in run.glob("checkpoints/*[0-9]") if not p.with_suffix(".unfinished").exists()]
    return sorted(paths, key=lambda path: int(path.name))


def results(run: Path) -> dict[str, Any]:
    """A run's `results.json` without times and peak memory, and the checksum that covers them."""
    content = json.loads((run / "results.json").read_bytes())
    return {k: v for k, v in content.items() if k not in ("seconds", "peak_bytes", "checksum")}


def weights(run: Path) -> dict[str, bytes]:
    """Every array of a run's newest checkpoint, with the replay memory and the optimiser's."""
    arrays = orbax_trees.read(checkpoints(run)[-1] / "state")
    return {name: np.asarray(array).tobytes() for name, array in arrays.items()}


def table(output: str) -> list[str]:
    """The words of a sweep's or a report's tables, without times and peak memory."""
    text = output[output.find("\nTuning: ") + 1 :]
    return re.sub(r"[\d.,]+ (core-)?(s|min|h|[MG]B)\b|-{2,}|─+", "", text).split()
