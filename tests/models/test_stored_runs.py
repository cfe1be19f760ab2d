"""A run that an earlier release stored keeps the backbone that it was trained with."""

import json

import numpy as np
import pytest

from ocl_jax.errors import UserError
from ocl_jax.training import open_run, reopening, run
from tests.tiny_backbones import write_dinov2, write_preprocessor


def test_a_run_keeps_its_reading_of_a_backbone_that_was_partly_ignored(tmp_path):
    folder, old = write_dinov2(tmp_path / "dino", depth=1), tmp_path / "old"
    config = {
        "data": {"first_tasks": 1},
        "model": {"pretrained": str(folder), "frozen": True},
        "method": {"name": "simplecil"},
    }
    images = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
    results, features = run(config, old, progress=False), open_run(old).embed(images)

    # Release 0.2.0 stored that same run whether or not the backbone had what is added here.
    write_preprocessor(folder, image_mean=0.1, image_std=0.9)
    run(config, tmp_path / "new", progress=False)
    assert np.abs(open_run(tmp_path / "new").embed(images) - features).max() > 0.01
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"unheard_of": 1}))
    with pytest.raises(UserError, match="unheard_of"):
        run(config, tmp_path / "third", progress=False)

    assert np.array_equal(open_run(old).embed(images), features)
    assert reopening.with_data(old)[0].fingerprints == results["data"]["fingerprints"]
    (old / "results.json").unlink()
    assert run(config, old, progress=False)["accuracy_matrix"] == results["accuracy_matrix"]
