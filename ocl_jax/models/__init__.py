"""Backbones: Linen modules called as `module(images, mask, train)` that return features."""

from ocl_jax.models.resnet import ResNet

__all__ = ["ResNet"]
