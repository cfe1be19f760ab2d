"""What JAX will run on."""

import os

import jax

from ocl_jax.errors import UserError, describe


def local_devices() -> list[jax.Device]:
    """Takes hold of this process's devices, or says in one line why there are none."""
    try:
        return jax.local_devices()
    except AssertionError as error:  # JAX skips CUDA if it sees no card, and is left with nothing.
        raise UserError(
            f"JAX_PLATFORMS is {os.environ.get('JAX_PLATFORMS')}, but no NVIDIA GPU is visible; "
            "check nvidia-smi, and that this job or container was given a GPU"
        ) from error
    except RuntimeError as error:
        raise UserError(f"JAX finds no device: {describe(error)}") from error


def usable_cores() -> int:
    """Returns how many of the CPU's cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_chips() -> int:
    """Returns how many cards or chips this host has. A chip of TPU v2 or v3 holds two devices."""
    return len({tuple(d.coords) if d.platform == "tpu" else d.id for d in local_devices()})
