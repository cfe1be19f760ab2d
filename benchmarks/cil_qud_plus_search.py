"""The configs of CIL-QUD+ that were tried on validation images. docs/results.md has their table."""

import runpy
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ocl_jax.presets import choose

_PLAIN = {"method.stored_batch_size": 24, "method.blend": 0.0, "method.stored_crop_area": 1.0}
_TRIALS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "random_pick": {},
    "current_images": {"method.epochs": 5},  # In place of the query's time.
    "half_rate": {"method.learning_rate": 0.02, "method.stored_batch_size": 24},
    "less_distillation": {
        "method.stored_batch_size": 32,
        "method.distilled_batch_size": 32,
        "method.regularizer_weight": 0.25,
        "method.label_weight": 0.0,
    },
    "three_stages": {
        "model.stride": 1,
        "model.width": 32,
        "model.blocks": (2, 2, 2),
        "method.epochs": 3,
        "method.stored_batch_size": 24,
        "method.label_weight": 0.05,
    },
    "plain_views": _PLAIN,
    "plain_views_longer": _PLAIN | {"method.epochs": 8},
    "held_features": _PLAIN | {"method.label_weight": 0.0, "method.feature_weight": 3.0},
}


def get_config(words: str = "") -> ConfigDict:
    """One trial, on the data set that another word names."""
    trial = choose(words, list(_TRIALS))
    kept = [w for w in words.split(",") if w != trial or w in ("random_pick", "current_images")]
    usual = runpy.run_path(str(Path(__file__).parent.parent / "configs/cil_qud.py"))["get_config"]
    config = usual(",".join(["cil_qud_plus", *kept]))
    config.update_from_flattened_dict(_TRIALS[trial] | {"data.evaluate_on": "validation"})
    return config
