"""Compares the pretrained backbones' features with those of timm and of transformers.

    pip install timm transformers
    python -m benchmarks.models.pretrained_agreement

The images are scikit-learn's two photographs and their mirror images. It fails if any feature
differs by more than 1e-3.
"""

import sys

import jax
import numpy as np
import sklearn.datasets
import timm
import torch
import transformers

from ocl_jax.data.images import resize
from ocl_jax.models.pretrained import load_pretrained
from ocl_jax.presets.benchmarks import BACKBONES

TOLERANCE = 1e-3


def original_features(name: str, pixels: np.ndarray) -> np.ndarray:
    """Features from the publisher's implementation, with the publisher's normalisation."""
    mean, std = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
    if name.startswith("timm/"):
        model = timm.create_model(f"hf_hub:{name}", pretrained=True, num_classes=0)
        mean, std = (model.pretrained_cfg[key] for key in ("mean", "std"))
    else:
        model = transformers.Dinov2Model.from_pretrained(name)
    images = torch.from_numpy((pixels - np.float32(mean)) / np.float32(std)).permute(0, 3, 1, 2)
    with torch.no_grad():
        output = model.eval()(images)
    return getattr(output, "pooler_output", output).numpy()


def main() -> int:
    """Prints a row for each backbone and size."""
    photographs = sklearn.datasets.load_sample_images().images
    photographs += [np.ascontiguousarray(image[:, ::-1]) for image in photographs]
    print(f"timm {timm.__version__}, transformers {transformers.__version__}")
    worst = 0.0
    for name in (fields["model.pretrained"] for fields in BACKBONES.values()):
        for size in (224,) if "vit" in name else (112, 224):  # Timm's ViT takes one size.
            pixels = np.stack([resize(image, size) for image in photographs]) / np.float32(255)
            backbone, mask = load_pretrained(name, image_size=size), np.ones(len(pixels), bool)
            variables = backbone.lazy_init(jax.random.key(0), pixels, mask, False)
            with jax.default_matmul_precision("highest"):
                ours = jax.jit(backbone.apply, static_argnums=3)(variables, pixels, mask, False)
            theirs = original_features(name, pixels)
            difference = float(np.abs(ours - theirs).max())
            worst = max(worst, difference)
            print(f"{name} at {size} px: {difference:.1e}, in values up to {theirs.max():.1f}")
    return int(not worst <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
