"""Reads pickled dictionaries of numeric arrays without running anything that they name."""

import io
import pickle
import pickletools
import re
from typing import Any

import numpy as np

from ocl_jax.data.files import File
from ocl_jax.data.source import reading
from ocl_jax.errors import UserError


def read_pickle(file: File) -> dict[str, Any]:
    """Returns the dictionary in `file`, which Python 2 or 3 may have written."""
    stream = io.BytesIO(file.read())
    with reading(file.name):
        _check_sizes(stream)
        try:
            content = _Unpickler(stream, encoding="bytes").load()
        except _Refused as error:
            raise UserError(
                f"{file.name} was refused: it holds {error}, not just arrays."
            ) from None
        return {
            as_text(key): value.array if isinstance(value, _Array) else value
            for key, value in content.items()
        }


def as_text(value: str | bytes) -> str:
    """Returns a string that Python 2 may have stored as bytes."""
    return value.decode("latin-1") if isinstance(value, bytes) else value


def _check_sizes(stream: io.BytesIO) -> None:
    """Refuses a pickle's oversized lengths and memo indices, which unpickling would allocate."""
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if opcode.name.endswith("PUT") and int(argument or 0) > count:
            raise ValueError(f"it stores an object under the number {argument}")
    stream.seek(0)


class _Refused(Exception):
    pass


# NumPy's own constructors are not admitted either: given an object dtype, they would read
# pointers from the file. These stand-ins take their place.
class _Dtype:
    def __init__(self, code: str | bytes, *_: Any) -> None:
        if not re.fullmatch(r"[biuf]\d", as_text(code)):
            raise _Refused(f"values of type {as_text(code)!r}")
        self.dtype = np.dtype(as_text(code))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(">" if as_text(state[1]) == ">" else "<")


class _Array:
    def __init__(self, *_: Any) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, content = state[-4:]
        self.array = _from_buffer(content, dtype, shape, "F" if fortran else "C")


def _from_buffer(content: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(content, dtype.dtype).reshape(shape, order=order)


def _scalar(dtype: _Dtype, content: bytes) -> int | float:
    return np.frombuffer(content, dtype.dtype).item()


def _encode(text: str, _: str) -> bytes:
    return text.encode("latin-1")


_ADMITTED = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": _encode,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if full_name not in _ADMITTED:
            raise _Refused(repr(full_name))
        return _ADMITTED[full_name]
