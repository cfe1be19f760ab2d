"""Continual learning with unlabeled, open-world images, in JAX."""

__version__ = "0.3.0"
__all__ = ["__version__"]
