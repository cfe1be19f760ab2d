"""An ONNX export, served without JAX."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ocl_jax.learner import Learner
from tests.learner.pictures import latest, write_classes, write_cluttered, write_pile
from tests.tiny_backbones import write_dinov2, write_resnet

WITHOUT_JAX = """
import runpy, sys
sys.modules.update(ocl_jax=None, jax=None)
sys.path.insert(0, "deploy")
runpy.run_path("deploy/serve.py", run_name="__main__")
"""


@pytest.mark.parametrize("write", [write_dinov2, write_resnet])
def test_onnx_runtime_gives_what_predict_gives(write):
    learner, pile = Learner("model"), write_pile("pile", range(5), count=6)
    labeled = write_classes("labeled", {"cat": 0, "dog": 1, "owl": 2})
    learner.update(labeled, pile, backbone=write(Path("weights")))
    require_same_answers(learner, pile, 30)


@pytest.mark.parametrize(("write", "sizes"), [(write_dinov2, {"patch": 2}), (write_resnet, {})])
def test_merged_adapters_and_patch_features_are_exported(write, sizes, monkeypatch):
    hits = iter([0, 1])  # So that the fine-tuning is kept.
    monkeypatch.setattr("ocl_jax.learner.updating.refit.held_out_hits", lambda *_: next(hits))
    learner, backbone = Learner("model"), write(Path("weights"), image_size=32, **sizes)
    learner.update(write_cluttered("labeled", range(4)), backbone=backbone)
    frozen, report = latest("model").backbone, learner.update(finetune_epochs=2)
    assert latest("model").backbone != frozen
    assert ("centre" in str(report.features)) == (write is write_dinov2)
    require_same_answers(learner, write_cluttered("pile", range(5), seed=1), 50)


def require_same_answers(learner, pile, count):
    learner.export("deploy", onnx=True)
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_JAX, pile], capture_output=True, check=True
    )
    served = {row["path"]: row for row in map(json.loads, done.stdout.splitlines())}
    assert (len(served), done.stderr) == (count, b"")
    for p in learner.predict(pile):
        row = served[p.path]
        assert (row["label"], row["unknown"]) == (p.label, p.unknown)
        assert (row["score"], row["novelty"]) == pytest.approx((p.score, p.novelty), abs=1e-3)
