"""Continual learning with unlabeled, open-world images, in JAX."""

__version__ = "0.2.0"
__all__ = ["__version__"]
