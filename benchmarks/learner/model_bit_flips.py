"""Changes single bits of a model folder and its feature cache, and runs the commands on each.

python -m benchmarks.learner.model_bit_flips [--flips 500] [--seed 0]

The kinds of file take turns. `predict`, `discover`, `update` and `--rollback` each meet every
changed bit in a copy of their own, and fine-tuning meets those of the images and its checkpoint.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import jax

from benchmarks.learner import model_trials
from benchmarks.training import bit_flips, kills
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.updating import finetune

_MODEL, _OUT = Path("trial/model"), Path("trial/out")
_COMMANDS = {
    "predict": ["predict", _MODEL, "earlier", "pile"],
    "discover": ["discover", _MODEL, "pile", "--out", _OUT],
    "update": ["update", _MODEL, "--labeled=new", "--unlabeled=pile"],
    "--rollback": ["update", _MODEL, "--rollback"],
    "fine-tuning": ["update", _MODEL, "--finetune_epochs=2"],
}
_READ_BY_FINE_TUNING = ("images", "checkpoint")


def files() -> dict[str, list[Path]]:
    """The files of `start` by kind, once a fine-tuning has been stopped at its checkpoint."""
    model, save = Path("start/model"), finetune.Checkpoints.save

    def save_and_stop(*arguments: Any) -> None:
        save(*arguments)
        raise KeyboardInterrupt

    bit_flips.call("predict", model, "new", "pile")  # Fills the cache.
    with (
        mock.patch.object(finetune, "CHECKPOINT_SECONDS", 0),
        mock.patch.object(finetune.Checkpoints, "save", save_and_stop),
    ):
        bit_flips.call("update", model, "--finetune_epochs=2")
    named = [entry["files"] for entry in Folder(model).history()]
    found = {
        **{name: {model / name} for name in ("model.json", "model.backup.json")},
        **{part: {model / "arrays" / n[part] for n in named} for part in ("backbone", "state")},
        "images": model.glob("images/*"),
        "checkpoint": filter(Path.is_file, model.glob("arrays/*.checkpoint/**/*")),
        "feature cache": Path("start/cache").glob("features-*/*"),
    }
    return {kind: sorted(p for p in paths if p.stat().st_size) for kind, paths in found.items()}


def run(name: str, path: Path | None = None, seed: str = "") -> tuple[bit_flips.Answer, Any]:
    """Runs a command on a copy in which a bit of this file is changed, and returns its result."""
    shutil.rmtree("trial", ignore_errors=True)
    shutil.copytree("start", "trial")
    if path:
        bit_flips.flip(Path("trial", path.relative_to("start")), random.Random(seed))
    answer = bit_flips.call(*_COMMANDS[name])
    if answer.status != 0:
        return answer, None
    if _COMMANDS[name][0] == "update":
        return answer, (answer.out, model_trials.outcome(_MODEL), {})
    page = "".join(file.read_text("utf-8") for file in _OUT.glob("index.html"))
    content = json.loads(found[1]) if (found := re.search(r'/json">(.*)</script>', page)) else {}
    content.pop("edition", None)  # It is random.
    known = content.pop("known", None)
    return answer, (answer.out, content, known)


def main() -> None:
    """Prints a table, and fails at a silent difference, an unclear refusal or a traceback."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flips", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    given, counted = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as top, contextlib.chdir(top):
        jax.config.update("jax_enable_compilation_cache", False)  # It would be copied with `start`.
        model_trials.make()
        kinds = files()
        os.environ["OCL_JAX_CACHE"] = f"{top}/trial/cache"
        wanted = {name: run(name)[1] for name in _COMMANDS}
        if None in wanted.values() or not wanted["discover"][1]["groups"]:
            raise SystemExit("the undamaged model fails a command, or finds no group")
        for number, kind in enumerate(itertools.islice(itertools.cycle(kinds), given.flips)):
            seed = f"{given.seed} {number}"
            path = random.Random(f"file {seed}").choice(kinds[kind])
            for name in _COMMANDS:
                if name == "fine-tuning" and kind not in _READ_BY_FINE_TUNING:
                    continue
                answer, result = run(name, path, seed)
                # The page may lack an image, if the command says so.
                parts = 2 if "so not on the page" in answer.err else 3
                is_same = result is not None and result[:parts] == wanted[name][:parts]
                counted.append((kind, verdict := bit_flips.judge(answer, is_same)))
                if verdict.is_fault:
                    print(number, path, name, verdict, answer.err, sep="\t", file=sys.stderr)
    kills.print_tally("File", counted)
    sys.exit(any(verdict.is_fault for _, verdict in counted))


if __name__ == "__main__":
    main()
