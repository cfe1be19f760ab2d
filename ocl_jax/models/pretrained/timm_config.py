"""The parts of a `config.json` that all of timm's networks share."""

from collections.abc import Collection, Mapping
from typing import Any

from ocl_jax.models.pretrained.family import Tree
from ocl_jax.models.pretrained.settings import OF_TRANSFORMERS, unknown_settings

_LABELS = {"num_classes", "label_names", "label_descriptions", "labels", "label_offset"}
_TOP = {"architecture", "pretrained_cfg", "model_args", "num_features", "do_pooling"}
_ARGUMENTS = {"num_classes", "drop_rate", "drop_path_rate"}
# Images are stretched to a square, whatever crop and filter the publisher evaluated with.
_PRETRAINED = (
    {"mean", "std", "fixed_input_size", "min_input_size", "test_input_size"}
    | {"interpolation", "crop_pct", "test_crop_pct", "crop_mode", "pool_size", "test_pool_size"}
    | {"architecture", "tag", "tags", "first_conv", "classifier", "custom_load"}
    | {"url", "file", "source", "hf_hub_id", "hf_hub_filename", "origin_url"}
    | {"license", "description", "notes", "paper_name", "paper_ids"}
)


def unsupported(config: Tree, accepted: Collection[str], required: Mapping[str, Any]) -> list[str]:
    """`Family.unsupported`, for a network with these `model_args`; see `unknown_settings`."""
    trained, arguments = config["pretrained_cfg"], config.get("model_args")
    pooling = {"global_pool": required["global_pool"]}
    square = {"input_size": [3, *trained["input_size"][-1:] * 2]}
    return [
        *unknown_settings(config, _TOP | _LABELS | OF_TRANSFORMERS, pooling),
        *unknown_settings(trained, _PRETRAINED | _LABELS, square, "pretrained_cfg."),
        *unknown_settings(
            arguments, {*accepted, *_ARGUMENTS}, {"in_chans": 3, **required}, "model_args."
        ),
    ]


def preprocessing(config: Tree) -> Tree:
    """The architecture's `pixel_mean`, `pixel_std` and `image_size`."""
    trained = config["pretrained_cfg"]
    pixels = {"pixel_mean": trained["mean"], "pixel_std": trained["std"]}
    return pixels | {"image_size": trained["input_size"][-1]}
