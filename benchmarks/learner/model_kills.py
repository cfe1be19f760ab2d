"""Kills `ocl-jax update` at seeded random moments, repeats it, and compares with an unbroken one.

python -m benchmarks.learner.model_kills [--kills 50] [--seed 0]

Only a kill that meets a live process counts. Half of the moments are drawn from all the time after
the command has locked the folder, and half from its commit, which lasts only milliseconds.
"""

import argparse
import contextlib
import dataclasses
import itertools
import math
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.learner import model_trials
from benchmarks.training import kills
from ocl_jax.learner import Learner
from ocl_jax.learner.storage.folder import Folder

_MODEL = Path("trial/model")
# So short a fine-tuning would never reach a checkpoint.
_WITH_CHECKPOINTS = (
    "import sys; from ocl_jax import cli; from ocl_jax.learner.updating import finetune; "
    "finetune.CHECKPOINT_SECONDS = 0; sys.exit(cli.main())"
)
_UPDATE = ["update", str(_MODEL), "--labeled=new", "--unlabeled=pile"]
_COMMANDS = {
    "update": [kills.OCL_JAX, *_UPDATE],
    "--rollback": [kills.OCL_JAX, "update", str(_MODEL), "--rollback"],
    "fine-tuning": [sys.executable, "-c", _WITH_CHECKPOINTS, *_UPDATE, "--finetune_epochs=20"],
}


@dataclasses.dataclass(frozen=True)
class Unbroken:
    """What a command leaves, and the seconds that each of its `stages` lasts."""

    outcome: Any
    seconds: dict[str, float]


def reset() -> dict[str, Callable[[], bool]]:
    """Makes a new copy of the model and its cache. Returns, for each stage, whether it began."""
    shutil.rmtree("trial", ignore_errors=True)
    shutil.copytree("start", "trial", ignore=shutil.ignore_patterns(".lock"))
    backup = _MODEL / "model.backup.json"
    written = backup.stat().st_mtime_ns
    return {
        "work": (_MODEL / ".lock").exists,
        "commit": lambda: backup.stat().st_mtime_ns != written,
    }


def unbroken(command: list[str]) -> Unbroken:
    """Runs a command to its end, watching the folder."""
    stages, began, changes = reset(), {}, {}

    def watch() -> bool:
        for name in (name for name, has_begun in stages.items() if has_begun()):
            began.setdefault(name, time.monotonic())
        changes.setdefault((_MODEL / "model.json").stat().st_mtime_ns, time.monotonic())
        return False

    ending = kills.kill_at(command, math.inf, watch)
    watch()
    if ending.status:
        raise SystemExit(ending.output)
    ends = {"work": time.monotonic(), "commit": max(changes.values())}
    return Unbroken(model_trials.outcome(_MODEL), {name: ends[name] - began[name] for name in ends})


def trial(command: list[str], wanted: Unbroken, stage: str, rng: random.Random) -> str:
    """Kills a command until a kill meets it alive, repeats it, and says what came of that."""
    while not kills.kill_at(
        command, rng.uniform(0, wanted.seconds[stage]), reset()[stage]
    ).was_killed:
        pass
    history = model_trials.outcome(_MODEL)[0]
    if history not in (model_trials.outcome(Path("start/model"))[0], wanted.outcome[0]):
        return "FAULT: neither the old model nor the new"
    next(Learner(_MODEL).predict("pile/0.png"))
    again, folder = kills.kill_at(command, math.inf), Folder(_MODEL)
    if again.status or model_trials.outcome(_MODEL) != wanted.outcome:
        print(again.output, file=sys.stderr)
        return "FAULT: another end"
    if not all(folder.has_image(bytes.fromhex(path.stem)) for path in _MODEL.glob("images/*.png")):
        return "FAULT: a damaged image"
    if "Continuing the fine-tuning" in again.output:
        return "same end, from a checkpoint"
    return f"same end, killed {'after' if history == wanted.outcome[0] else 'before'} the commit"


def main() -> None:
    """Prints a table, and fails if any kill changed the end."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    given, counted = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as top, contextlib.chdir(top):
        model_trials.make()
        os.environ.update(
            OCL_JAX_CACHE=f"{top}/trial/cache",
            JAX_COMPILATION_CACHE_DIR=f"{top}/xla",
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        )
        wanted = {}
        for name, command in _COMMANDS.items():
            cold, wanted[name] = unbroken(command), unbroken(command)
            if cold.outcome != wanted[name].outcome:
                raise SystemExit(f"two unbroken runs of {name} differ")
        plan = itertools.cycle(itertools.product(("work", "commit"), _COMMANDS))
        for number, (stage, name) in enumerate(itertools.islice(plan, given.kills)):
            rng = random.Random(f"{given.seed} {number}")
            counted.append((name, trial(_COMMANDS[name], wanted[name], stage, rng)))
            print(number, stage, *counted[-1], sep="\t", file=sys.stderr)
    kills.print_tally("Command", counted)
    sys.exit(any(verdict.startswith("FAULT") for _, verdict in counted))


if __name__ == "__main__":
    main()
