"""Writes a model as a `jax.export` program, with all that serving it needs."""

import datetime
import hashlib
import importlib.resources
from pathlib import Path

import jax
import numpy as np

from ocl_jax import _formats
from ocl_jax.learner.storage.model import Model
from ocl_jax.learner.writing import destinations
from ocl_jax.models.pretrained.embedding import embed

FORMAT_VERSION = 1

_PLATFORMS = ("cpu", "cuda", "tpu")
# Neither imports anything of ours.
_SOURCES = {"serve.py": "learner/writing/serve.py.txt", "preprocess.py": "data/sources/images.py"}


def save(model: Model, out: Path) -> None:
    """Fills `out`, which must be new, empty, or an earlier export."""
    backbone, head, side = model.backbone, model.head, model.backbone.image_size

    def classify(images: jax.Array) -> dict[str, jax.Array]:
        label, score = head.classify(embed(backbone, backbone.pretrained_variables(), images))
        return {"label": label, "score": score, "unknown": score < model.threshold}

    with destinations.replacing(
        out, "export.json", r"model\.jax|serve\.py|preprocess\.py"
    ) as scratch:
        images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), side, side, 3), np.uint8)
        program = jax.export.export(jax.jit(classify), platforms=_PLATFORMS)(images)
        (scratch / "model.jax").write_bytes(program.serialize())
        for name, source in _SOURCES.items():
            text = (importlib.resources.files("ocl_jax") / source).read_bytes()
            (scratch / name).write_bytes(text.replace(b"JAX_VERSION", jax.__version__.encode()))
        description = {
            "format_version": FORMAT_VERSION,
            "classes": list(model.classes),
            "image_size": side,
            "input": "uint8 [n, image_size, image_size, 3]: upright sRGB over white, stretched "
            "bicubically. The program normalises it.",
            "threshold": model.threshold,
            "jax": jax.__version__,
            "date": datetime.date.today().isoformat(),
            # Not serve.py, which is there to be adapted.
            "sha256": {
                name: hashlib.sha256((scratch / name).read_bytes()).hexdigest()
                for name in ("model.jax", "preprocess.py")
            },
        }
        _formats.write_json(scratch / "export.json", description)
