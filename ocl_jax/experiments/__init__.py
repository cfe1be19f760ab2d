"""Sweeps, tuning, tables and plots: the work of `ocl-jax sweep` and `ocl-jax report`."""
