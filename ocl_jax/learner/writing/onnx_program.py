"""Converts a classifier to ONNX with jax2onnx, and checks the result in ONNX Runtime."""

import functools
import logging
import os
import warnings
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax.errors import UserError, describe
from ocl_jax.models import layers

_TOLERANCE = 1e-3


def converted(classify: Callable[[jax.Array], dict[str, jax.Array]], side: int) -> bytes:
    """The ONNX model of a function of any number of uint8 images, with its outputs' names."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import jax2onnx
        import onnxruntime
    except ImportError as error:
        raise UserError(
            f"--onnx needs the extra onnx: pip install 'ocl-jax[onnx]' ({error})"
        ) from error
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # Both warn at length of any loop.
    onnxruntime.set_default_logger_severity(3)
    images = np.random.default_rng(0).integers(0, 256, (3, side, side, 3), np.uint8)
    expected = jax.jit(classify)(images)

    warnings.filterwarnings("ignore", "Explicitly requested dtype float64")  # By the converter.

    def plain(images: jax.Array) -> dict[str, jax.Array]:
        with nn.intercept_methods(_plain_layer):
            return classify(images)

    try:
        content = jax2onnx.to_onnx(
            plain,
            [jax.ShapeDtypeStruct(("n", side, side, 3), np.uint8)],
            input_names=["images"],
            output_names=sorted(expected),
        ).SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        found = session.run(["top_scores", "novelty"], {"images": images})
    except Exception as error:  # The converter and the runtime have many kinds.
        raise UserError(f"this model cannot be converted to ONNX: {describe(error)}") from error
    for name, values in zip(("top_scores", "novelty"), found, strict=True):
        if not np.allclose(values, expected[name], atol=_TOLERANCE):
            raise UserError(
                f"the ONNX model's {name} differs from the model's; export without --onnx"
            )
    return content


def _plain_layer(call: Any, arguments: Any, keywords: Any, context: Any) -> Any:
    """ONNX has the batch first, and cannot choose a convolution's form by the platform."""
    layer = context.module
    if isinstance(layer, layers.ForEachImage):
        return arguments[0]
    if context.method_name != "__call__" or not isinstance(layer, layers.Conv | layers.MaxPool):
        return call(*arguments, **keywords)
    if isinstance(layer, layers.MaxPool):  # After a ReLU, so zeros will do as padding.
        x = jnp.pad(arguments[0], [(1, 1), (1, 1), (0, 0), (0, 0)])
        ends = x.shape[0] - 2, x.shape[1] - 2
        taps = (x[i : i + ends[0] : 2, j : j + ends[1] : 2] for i in range(3) for j in range(3))
        return functools.reduce(jnp.maximum, taps)
    x, kernel = arguments[0].transpose(2, 3, 0, 1), layer.variables["params"]["kernel"]
    strides, padding = (layer.stride,) * 2, [(layer.size // 2,) * 2] * 2
    x = jax.lax.conv_general_dilated(x, kernel.transpose(3, 2, 0, 1), strides, padding)
    return x.transpose(2, 3, 0, 1)
