"""Stores a tiny run and a tiny model, which every later release must open. Run it for a new format.

python -m tests.released.store tests/released/v4

`finetuned_v2` is a model of two classes that release 0.2.0 fine-tuned, with all of its weights.
"""

import contextlib
import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from ocl_jax import _formats
from ocl_jax.learner import Learner
from ocl_jax.training import loop, run
from ocl_jax.training.signals import Stopped
from tests.learner.pictures import picture, write_classes, write_pile
from tests.support import checkpoints_in
from tests.tiny_backbones import write_dinov2

_STOP_AT_STEP = 9  # Within the second task.


def store_runs(folder):
    labels = np.arange(100) % 5
    images = np.stack([picture(kind, number) for number, kind in enumerate(labels)])
    np.savez_compressed(folder / "images.npz", images=images, labels=labels)
    config = {
        "data": {"name": "custom", "path": str(folder / "images.npz"), "num_tasks": 2},
        "model": {"width": 4, "blocks": (1,)},
        "optimizer": {"momentum": 0.9},
        "method": {"num_proxies": 6, "memory_size": 8, "epochs": 4}
        | {"averaging": 0.5, "class_means": True},
    }
    train = loop.train

    def stopping(*arguments):
        for chunk in train(*arguments):
            if chunk.state.step == _STOP_AT_STEP:
                signal.raise_signal(signal.SIGTERM)
            yield chunk

    try:
        with mock.patch.object(loop, "train", stopping):
            run(config, folder / "stopped", progress=False)
    except Stopped:
        run(config, shutil.copytree(folder / "stopped", folder / "finished"), progress=False)
    for workdir in (folder / "stopped", folder / "finished"):
        for path in [workdir / "tensorboard", *checkpoints_in(workdir)[:-1]]:
            shutil.rmtree(path)
        for mark in workdir.rglob("commit_success.txt"):
            mark.write_text("")  # Orbax notes the folder there.
        identity = json.loads((workdir / "run.json").read_text())
        _formats.write_json(workdir / "run.json", identity | {"paths": {}})


def store_model(folder):
    learner = Learner(folder / "model")
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        write_dinov2(Path("backbone"), width=16, depth=1, gain=2)
        learner.update(write_classes("first", {"cat": 0, "dog": 1}, count=5), backbone="backbone")
        learner.update(
            write_classes("second", {"owl": 2}, count=5),
            write_pile("pile", range(4)),
            calibrate=write_classes("test", {"cat": 0, "dog": 1}, count=12, seed=7),
        )
        Path("fix.csv").write_text("path,label\nfirst/dog/0.png,owl\n")
        learner.update("fix.csv")
        learner.rename("owl", "hawk")
    predictions = learner.predict(write_pile(folder / "pile", range(4), count=1, seed=5))
    answers = {Path(p.path).name: [p.label, p.score, p.unknown, p.novelty] for p in predictions}
    _formats.write_json(folder / "predictions.json", answers)


if __name__ == "__main__":
    (target := Path(sys.argv[1]).absolute()).mkdir()
    store_runs(target)
    store_model(target)
    for path in [*target.rglob(".lock"), *target.glob("finished/*.png")]:
        path.unlink()
