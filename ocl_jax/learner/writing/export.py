"""Writes a model as a `jax.export` or an ONNX program, with all that serving it needs."""

import datetime
import hashlib
import importlib.resources
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax import _formats
from ocl_jax.learner.storage.model import Model
from ocl_jax.learner.writing import destinations, onnx_program
from ocl_jax.models.pretrained.embedding import features_of

FORMAT_VERSION = 1

_PLATFORMS = ("cpu", "cuda", "tpu")
# Neither imports anything of ours.
_SOURCES = {"serve.py": "learner/writing/serve.py.txt", "preprocess.py": "data/images.py"}
_FILES = r"model\.jax|model\.onnx|serve\.py|preprocess\.py"


def save(model: Model, out: Path, onnx: bool, top: int) -> None:
    """Fills `out`, which must be new, empty, or an earlier export."""
    used, side = np.flatnonzero(model.class_sizes), model.backbone.image_size
    classify = _classifier(model, min(top, len(used)))
    with destinations.replacing(out, "export.json", _FILES) as scratch:
        if onnx:
            program, packages = "model.onnx", "onnxruntime"
            (scratch / program).write_bytes(onnx_program.converted(classify, side))
        else:
            program, packages = "model.jax", f"jax=={jax.__version__} flatbuffers"
            images = jax.ShapeDtypeStruct(
                (*jax.export.symbolic_shape("n"), side, side, 3), np.uint8
            )
            exported = jax.export.export(jax.jit(classify), platforms=_PLATFORMS)(images)
            (scratch / program).write_bytes(exported.serialize())
        for name, source in _SOURCES.items():
            text = (importlib.resources.files("ocl_jax") / source).read_bytes()
            (scratch / name).write_bytes(text.replace(b"PACKAGES", packages.encode()))
        description = {
            "format_version": FORMAT_VERSION,
            "classes": [model.classes[number] for number in used],
            "image_size": side,
            "input": "uint8 [n, image_size, image_size, 3]: upright sRGB over white, stretched "
            "bicubically. The program normalises it.",
            "novelty_threshold": model.novelty_threshold,
            "jax": jax.__version__,
            "date": datetime.date.today().isoformat(),
            # Not serve.py, which is there to be adapted.
            "sha256": {
                name: hashlib.sha256((scratch / name).read_bytes()).hexdigest()
                for name in (program, "preprocess.py")
            },
        }
        _formats.write_json(scratch / "export.json", description)


def _classifier(model: Model, top: int) -> Callable[[jax.Array], dict[str, jax.Array]]:
    """From uint8 images to the outputs, whose labels count only the classes that have images."""
    numbers = np.cumsum(model.class_sizes > 0, dtype=np.int32) - 1

    def classify(images: jax.Array) -> dict[str, jax.Array]:
        features = features_of(model.backbone, model.backbone.pretrained_variables(), images)
        with jax.default_matmul_precision("highest"):
            answers = model.answer(features, top)
        labels = jnp.asarray(numbers)[answers.labels]
        return {
            "label": labels[:, 0],
            "score": answers.scores[:, 0],
            "unknown": answers.unknown,
            "novelty": answers.novelty,
            "top_labels": labels,
            "top_scores": answers.scores,
        }

    return classify
