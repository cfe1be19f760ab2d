"""The user's own methods and other parts of a run, under the names that configs give them.

A stored config holds only those names. So opening a run never imports anything: the user's file
must have been loaded first, as a config file or by an import.
"""

import dataclasses
import hashlib
import inspect
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import flax.linen as nn
import jax

from ocl_jax._options import suggestion
from ocl_jax.data import ScenarioBuilder
from ocl_jax.errors import UserError
from ocl_jax.methods import METHODS, READOUTS, Method, Readout
from ocl_jax.methods.diagnostics import require_unannotated_traits
from ocl_jax.methods.optimizers import OPTIMIZERS
from ocl_jax.models.pretrained.adapters import Adapter
from ocl_jax.models.pretrained.family import Family
from ocl_jax.models.pretrained.weights import FAMILIES

T = TypeVar("T", bound=type)

PARTS = ("model", "adapter", "optimizer", "scenario", "readout")
"""The groups of a config, besides `method`, whose `name` may be that of a registered class."""

_BUILT_IN = {
    "method": list(METHODS),
    "model": ["resnet", "fast", "identity"],
    "adapter": ["none", "low_rank"],
    "optimizer": list(OPTIMIZERS),
    "scenario": ["usual"],
    "readout": ["none", "moving_means"],
    "family": list(FAMILIES),
}
_BASES: dict[str, type] = {
    "method": Method,
    "readout": Readout,
    "scenario": ScenarioBuilder,
    "family": Family,
    "adapter": Adapter,
    "model": nn.Module,
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """A registered class, the file that registered it, and the digest of that file."""

    cls: type
    file: str
    digest: str


_entries: dict[tuple[str, str], Entry] = {}


def register(name: str) -> Callable[[T], T]:
    """Makes a class decorator that lets configs name a part of your own.

    The class is a subclass of `Method`, `Readout`, `ScenarioBuilder`, `Adapter` or `Family`; a Flax
    module, called as `backbone(images, mask, train)`; or a class whose instances turn a learning
    rate into an Optax optimiser. It is made a frozen dataclass unless it is one, and its fields
    with plain defaults become the options of its group.
    """
    if not isinstance(name, str) or not name or not name.isprintable():
        raise UserError('register takes a name, as in @register("my_method")')
    file = inspect.stack(0)[1].filename

    def decorate(cls: T) -> T:
        group = _group_of(cls)
        is_ours = name in _BUILT_IN[group] or (group == "readout" and name in READOUTS)
        if is_ours:
            raise UserError(f"{name!r} is the name of one of our own; choose another")
        if "__dataclass_fields__" not in vars(cls):
            dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        if group in ("method", "readout", "family"):
            require_unannotated_traits(cls, _BASES[group])
        if issubclass(cls, Readout):
            _name_readout(cls, name)
        if issubclass(cls, Family):
            _add_family(cls, name, file)
        source = Path(file).read_bytes() if Path(file).is_file() else b""
        _entries[group, name] = Entry(cls, file, hashlib.sha256(source).hexdigest()[:32])
        return cls

    return decorate


def find(group: str, name: object) -> Entry | None:
    """Returns the entry registered under a name for a config's group; None for a built-in part."""
    known = [*_BUILT_IN[group], *(known for kind, known in _entries if kind == group)]
    if not isinstance(name, str) or name not in known:
        hint = suggestion(str(name), known) or ";"
        hint += " --config=FILE loads one of your own, if FILE has or imports its @register"
        if group == "readout" and name in READOUTS:
            hint = "; the method's own options switch ours on, and main_readout chooses among them"
        raise UserError(f"{group}.name must be one of {', '.join(known)}, not {name!r}{hint}")
    return _entries.get((group, name))


def used_by(config: dict) -> list[Entry]:
    """The user's classes that a complete config names."""
    return list(filter(None, (find(group, config[group]["name"]) for group in ("method", *PARTS))))


def is_imported(entry: Entry) -> bool:
    """Returns whether an entry's file is a module of this process, and not only a config."""
    files = (inspect.getattr_static(module, "__file__", "") for module in [*sys.modules.values()])
    return os.path.abspath(entry.file) in files  # noqa: PTH100


def digest_of(entries: Iterable[Entry]) -> str:
    """The SHA-256 of the files that register these classes; empty without any."""
    return "+".join(sorted({entry.digest for entry in entries}))


def _add_family(cls: type[Family], name: str, file: str) -> None:
    linecache.checkcache(file)
    code = hashlib.sha256("".join(linecache.getlines(file)).encode()).hexdigest()  # Or of a cell.
    if name in FAMILIES and FAMILIES[name].code != code:
        jax.clear_caches()  # Compiled programs know a backbone only by its weights.
    FAMILIES[name] = cls(code=code)


def _name_readout(cls: type[Readout], name: str) -> None:
    # The results' keys are NAME_acc, robust_NAME and robust_NAME_transfer.
    if re.fullmatch("pooled|one_batch|mean|task_[0-9]+|robust(_.*)?|.*_transfer", name):
        raise UserError(f"a readout called {name!r} would be taken for a metric; rename it")
    cls.name, cls.title = name, vars(cls).get("title", name)


def _group_of(cls: type) -> str:
    if isinstance(cls, type):
        if groups := [group for group, base in _BASES.items() if issubclass(cls, base)]:
            return groups[0]
        if "__call__" in dir(cls):
            return "optimizer"
    raise UserError(
        f"cannot register {getattr(cls, '__name__', cls)}: it is not a subclass of Method, "
        "Readout, ScenarioBuilder, Adapter or Family, a Flax module, or a class whose __call__ "
        "makes an optimiser"
    )
