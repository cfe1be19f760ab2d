"""Reads what earlier releases stored of a run as today's values."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn

from ocl_jax.configuration.options import ModelOptions
from ocl_jax.configuration.spec import RunSpec
from ocl_jax.data import Scenario
from ocl_jax.errors import UserError
from ocl_jax.models.pretrained import Pretrained, weights
from ocl_jax.training import results


def outline(content: Mapping[str, Any], rebuilt: Callable[[], Scenario]) -> dict[str, Any]:
    """Returns the `scenario` of a run's results. Release 0.1.0 stored none, so it is rebuilt."""
    return content.get("scenario") or results.outline(rebuilt())


def backbone(spec: RunSpec, fingerprints: Mapping[str, str]) -> nn.Module:
    """Returns the backbone that a stored run with these fingerprints was trained with.

    Releases up to 0.2.0 ignored a DINOv2's image processor, and any setting or tensor that they did
    not know. A run that has the fingerprint of that reading keeps it.
    """
    if "backbone" in fingerprints and isinstance(spec.model, ModelOptions):
        with contextlib.suppress(UserError):  # Today's reading says what is wrong.
            then = spec.model.backbone(_partly_read)
            if isinstance(then, Pretrained) and fingerprints["backbone"].startswith(then.digest):
                return then
    return spec.backbone()


def _partly_read(name: str) -> weights.Weights:
    with weights.reporting_damage(name):
        published = weights.Published(name)
        return published.weights({} if published.kind == "dinov2" else published.processor())[0]
