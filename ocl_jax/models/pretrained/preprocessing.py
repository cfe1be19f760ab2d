"""Reads a `preprocessor_config.json` of transformers as pixel statistics and an image size."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ocl_jax.models.pretrained.settings import unknown_settings

LARGEST_SIZE = 1024

# Images are RGB, and stretched to a square whatever crop and filter the processor has.
_ACCEPTED = (
    {"do_normalize", "image_mean", "image_std", "do_rescale", "rescale_factor"}
    | {"do_resize", "size", "do_center_crop", "crop_size", "crop_pct", "resample"}
    | {"do_convert_rgb", "default_to_square", "use_square_size", "data_format", "return_tensors"}
    | {"image_processor_type", "feature_extractor_type", "processor_class", "disable_grouping"}
)


def unsupported(config: Mapping[str, Any]) -> list[str]:
    """The processor's settings that `own_values` would not follow. Other steps may be off."""
    return unknown_settings(config, _ACCEPTED, dict.fromkeys(config, False))


def own_values(config: Mapping[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    """The `pixel_mean`, `pixel_std` and `image_size` that a backbone's image processor stands for.

    Args:
        config: The content of the file.
        usual: The architecture, with the values to take where the file gives none.

    Raises:
        ValueError: The file's values are not usable.
    """
    mean, std = 0.0, 1.0
    if config.get("do_normalize", True):
        mean = config.get("image_mean", usual["pixel_mean"])
        std = config.get("image_std", usual["pixel_std"])
    # The processor rescales values of 0 to 255, and ours come divided by 255. The rounding makes
    # the usual factor exactly 1, however many digits the file gives it.
    factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    scale = round(255 * factor, 6)
    means, stds = (np.broadcast_to(np.array(values, float), 3) for values in (mean, std))
    if not (np.isfinite([*means, *stds, scale]).all() and min(*stds, scale) > 0):
        raise ValueError("its pixel statistics are out of range")
    side = min(_side(config) or usual["image_size"], LARGEST_SIZE)
    return {
        "pixel_mean": (means / scale).tolist(),
        "pixel_std": (stds / scale).tolist(),
        # The network ignores what is left over after the last whole patch.
        "image_size": side - side % usual["smallest_size"] if _side(config) else side,
    }


def _side(config: Mapping[str, Any]) -> int:
    """The shorter side of what the processor puts out, or 0 if it keeps each image's own."""
    for switch, key in (("do_center_crop", "crop_size"), ("do_resize", "size")):
        if config.get(switch, True) and (size := config.get(key)):
            return int(min(filter(None, size.values())) if isinstance(size, dict) else np.min(size))
    return 0
