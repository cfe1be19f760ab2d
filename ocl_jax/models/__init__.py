"""Backbones: Linen modules called as `module(images, mask, train)` that return features."""

from ocl_jax.models.pretrained import load_pretrained
from ocl_jax.models.pretrained.adapters import Adapter, LowRank
from ocl_jax.models.pretrained.family import Family
from ocl_jax.models.resnet import ResNet

__all__ = ["Adapter", "Family", "LowRank", "ResNet", "load_pretrained"]
