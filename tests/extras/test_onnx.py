"""An ONNX export, served without JAX."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ocl_jax.learner import Learner
from tests.learner.pictures import write_classes, write_pile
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
    learner.export("deploy", onnx=True)
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_JAX, pile], capture_output=True, check=True
    )
    served = {row["path"]: row for row in map(json.loads, done.stdout.splitlines())}
    assert (len(served), done.stderr) == (30, b"")
    for p in learner.predict(pile):
        row = served[p.path]
        assert (row["label"], row["unknown"]) == (p.label, p.unknown)
        assert (row["score"], row["novelty"]) == pytest.approx((p.score, p.novelty), abs=1e-3)
