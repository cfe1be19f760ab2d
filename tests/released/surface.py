"""Describes all that users' programs may rely on. Run it to add what is new to surface.txt."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import pkgutil
from pathlib import Path
from unittest import mock

import flax.linen as nn
import jax
from absl.flags import FlagValues

import ocl_jax
from ocl_jax import cli
from ocl_jax.cli.parser import Parser
from ocl_jax.configuration import config, words
from ocl_jax.configuration.flags import load
from ocl_jax.experiments.recipes import recipes
from ocl_jax.methods import METHODS
from ocl_jax.training import checkpoints
from tests.support import ROOT, Transparent, key, small

FILE = Path(__file__).with_name("surface.txt")
_FLAX = ("name", "parent", "scope")


def current():
    """For each public thing, its parts: parameters, flags, fields, words or stored arrays."""
    return dict([*_python(), *_commands(), *_configs(), *_states()])


def released():
    lines = (line.partition(":") for line in FILE.read_text().splitlines())
    return {name: parts.split() for name, _, parts in lines}


def breaks(old, new):
    """What a program that was written against `old` would miss in `new`."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name in old.keys() & new.keys():
        found += [f"{name} lacks {part}" for part in old[name] if part not in new[name]]
        if name.endswith("()"):
            added = [part for part in new[name] if part not in old[name]]
            found += [f"{name} now needs {part}" for part in added if "=" not in part]
    return found


def _python():
    modules = (module.name for module in pkgutil.iter_modules(ocl_jax.__path__, "ocl_jax."))
    for module in map(importlib.import_module, ["ocl_jax", *sorted(modules)]):
        for name in sorted(getattr(module, "__all__", ())):
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(thing):
                yield from _class(path, thing)
            else:
                yield (f"{path}()", _parameters(thing)) if callable(thing) else (path, [])


def _class(path, cls):
    if cls in METHODS.values():  # Its fields are its config's, and its interface is its bases'.
        yield path, [b.__name__ for b in cls.__mro__[1:] if b.__name__ in ocl_jax.methods.__all__]
        return
    yield f"{path}()", [] if issubclass(cls, Exception) else _parameters(cls)
    fields = {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for name in sorted(vars(cls).keys() - fields - {*dir(cls.__base__), *_FLAX}):
        if not name.startswith("_"):
            member = getattr(cls, name)
            if inspect.isfunction(vars(cls)[name]):
                member = member.__get__(cls)  # Without its first parameter, whatever its name.
            if callable(member) and inspect.isroutine(member):
                yield f"{path}.{name}()", _parameters(member)
            else:
                yield f"{path}.{name}", []


def _parameters(function):
    """Each with its default, and with its position unless it must be named."""
    parameters = inspect.signature(function).parameters.values()
    parts = []
    for place, p in enumerate(p for p in parameters if p.name != "self"):
        if p.kind is p.VAR_KEYWORD:
            parts.append("**=...")
        elif inspect.isclass(function) and issubclass(function, nn.Module) and p.name in _FLAX:
            continue
        else:
            position = f"{place}." * (p.kind is not p.KEYWORD_ONLY)
            parts.append(position + p.name + ("" if p.default is p.empty else _default(p.default)))
    return parts


def _default(value):
    plain = isinstance(value, int | float | str | tuple | None)
    return "=" + (repr(value).replace(" ", "") if plain else "...")


def _calls(owner, name):
    """Records the calls of a function, which still does its work."""
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def _commands():
    """The flags that each verb defines on its way to `--help`."""
    for verb in [*cli._ALL_VERBS, "evaluate MODEL FOLDER"]:
        with (
            _calls(Parser, "add_argument") as added,
            _calls(FlagValues, "__setitem__") as defined,
            contextlib.redirect_stdout(io.StringIO()),
        ):
            name, *arguments = verb.split()
            with contextlib.suppress(cli.HelpShown):
                cli._command(name)([*arguments, "--help"])
            if verb == "train":
                cli._command(name)(["--config=configs/openacl.py", "--help"])
        flags = {"--help", *(flag for call in added.mock_calls for flag in call.args[1:])}
        flags |= {f"--{call.args[1].partition('.')[0]}" for call in defined.mock_calls}
        yield f"ocl-jax {verb}", sorted(flag for flag in flags if flag.startswith("--"))
    yield "recipes", list(recipes())


def _configs():
    for path in sorted(ROOT.glob("configs/*.py")):
        known = words.known_words(*_offered(path, ""))
        if (plus := f"{path.stem}_plus") in known:  # Our own methods have further words.
            yield f"words of {plus}", words.known_words(*_offered(path, plus))
        yield f"configs/{path.name}", known
    shared = config.complete({})
    del shared["method"]
    yield "config", _fields(shared)
    for name in METHODS:
        yield f"config of {name}", _fields(config.complete({"method": {"name": name}})["method"])


def _offered(path, given):
    with _calls(words, "known_words") as known:
        load(f"{path}:{given}")
    return known.call_args.args


def _fields(fields):
    """With their defaults, since a stored config that lacks a field is read with its default."""
    return [name + _default(value) for name, value in config.flatten(fields).items()]


def _states():
    for name, cls in METHODS.items():
        method = small(cls, backbone=Transparent(), class_il=cls.settings == ("class_il",))
        state = jax.eval_shape(lambda method=method: method.init(key(), (8, 8, 3)))
        arrays = checkpoints._named(state).items()
        yield (
            f"checkpoint of {name}",
            [f"{k}={x.dtype}{list(x.shape)}".replace(" ", "") for k, x in arrays],
        )


if __name__ == "__main__":
    now = current()
    if faults := breaks(released() if FILE.exists() else {}, now):
        raise SystemExit("\n".join(["This would break released programs:", *faults]))
    FILE.write_text("".join(f"{' '.join([f'{name}:', *parts])}\n" for name, parts in now.items()))
