"""What happens when the user's own code fails, with `--debug` and without."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax

from ocl_jax.configuration.spec import RunSpec
from ocl_jax.errors import UserError, describe, last_place

_REMEDIES = {
    dataclasses.FrozenInstanceError: "; keep what changes in the state, with `state.keeping`",
    jax.errors.TracerBoolConversionError: "; a step is compiled, so use `jnp.where` for `if`",
}


@contextlib.contextmanager
def guarded(spec: RunSpec, debug: bool) -> Iterator[None]:
    """Shortens the errors of a user's code or, with `debug`, runs uncompiled to the first NaN."""
    if debug:
        with jax.disable_jit(), jax.debug_nans(True):
            yield
        return
    files = {entry.file for entry in spec.own_code}
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if not files:
            raise
        place = last_place(error, files) or min(files)
        cause = f"{type(error).__name__}: {describe(error)}{_REMEDIES.get(type(error), '')}"
        raise UserError(f"{place}: {cause} (--debug shows the traceback)") from error
