"""The user's own methods, backbones and optimisers, under the names that configs give them.

A stored config holds only those names. So opening a run never imports anything: the user's file
must have been loaded first, as a config file or by an import.
"""

import dataclasses
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import flax.linen as nn

from ocl_jax._options import suggestion
from ocl_jax.configuration.options import OPTIMIZERS
from ocl_jax.errors import UserError
from ocl_jax.methods import METHODS, Method
from ocl_jax.methods.diagnostics import require_unannotated_traits

T = TypeVar("T", bound=type)

_BUILT_IN = {"method": list(METHODS), "model": ["resnet"], "optimizer": list(OPTIMIZERS)}


@dataclasses.dataclass(frozen=True)
class Entry:
    """A registered class, the file that registered it, and the digest of that file."""

    cls: type
    file: str
    digest: str


_entries: dict[tuple[str, str], Entry] = {}


def register(name: str) -> Callable[[T], T]:
    """Makes a class decorator that lets configs name a method, a backbone or an optimiser.

    The class is a subclass of `Method`; a Flax module, called as `backbone(images, mask, train)`;
    or a class whose instances turn a learning rate into an Optax optimiser. It is made a frozen
    dataclass unless it is one, and its fields with plain defaults become the group's options.
    """
    if not isinstance(name, str) or not name or not name.isprintable():
        raise UserError('register takes a name, as in @register("my_method")')
    file = inspect.stack(0)[1].filename

    def decorate(cls: T) -> T:
        group = _group_of(cls)
        if name in _BUILT_IN[group]:
            raise UserError(f"{name!r} is the name of one of our own; choose another")
        if "__dataclass_fields__" not in vars(cls):
            dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        if group == "method":
            require_unannotated_traits(cls, Method)
        source = Path(file).read_bytes() if Path(file).is_file() else b""
        _entries[group, name] = Entry(cls, file, hashlib.sha256(source).hexdigest()[:32])
        return cls

    return decorate


def find(group: str, name: object) -> Entry | None:
    """What is registered for a group of a config under this name; None for one of our own."""
    known = [*_BUILT_IN[group], *(known for kind, known in _entries if kind == group)]
    if not isinstance(name, str) or name not in known:
        hint = suggestion(str(name), known) or "; --config=FILE loads one of your own"
        raise UserError(f"{group}.name must be one of {', '.join(known)}, not {name!r}{hint}")
    return _entries.get((group, name))


def used_by(config: dict) -> list[Entry]:
    """The user's classes that a complete config names."""
    return list(filter(None, (find(group, config[group]["name"]) for group in _BUILT_IN)))


def code_digest(config: dict) -> str:
    """That of the files which registered those classes; empty if there are none."""
    return "+".join(sorted({entry.digest for entry in used_by(config)}))


def _group_of(cls: type) -> str:
    if isinstance(cls, type):
        if issubclass(cls, Method):
            return "method"
        if issubclass(cls, nn.Module):
            return "model"
        if "__call__" in dir(cls):
            return "optimizer"
    raise UserError(
        f"cannot register {getattr(cls, '__name__', cls)}: it is not a subclass of Method, a Flax "
        "module, or a class whose __call__ makes an optimiser"
    )
