"""Decoded data sets on disk."""

import os
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    """Returns `$OCL_JAX_CACHE`, or else the user's cache folder."""
    return Path(os.environ.get("OCL_JAX_CACHE") or platformdirs.user_cache_dir("ocl_jax"))
