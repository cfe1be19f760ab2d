"""Turns the words after a config file's colon into a config."""

from ocl_jax.configuration.words import choose
from ocl_jax.presets.offline import offline_config
from ocl_jax.presets.online import online_config

__all__ = ["choose", "offline_config", "online_config"]
