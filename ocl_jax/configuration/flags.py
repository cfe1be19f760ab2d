"""Reads `--config=FILE:WORDS` and its `--config.FIELD=VALUE` overrides."""

import contextlib
import difflib
import re
import runpy
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

import ocl_jax
from ocl_jax.configuration import registry
from ocl_jax.configuration.config import Config, complete, flatten, in_effect, with_parts
from ocl_jax.configuration.words import UnknownWord
from ocl_jax.errors import UserError, last_place

_HOMES = (Path(ocl_jax.__file__).parent, Path(ocl_jax.__file__).parent.parent)
# What other verbs and other libraries call an option.
_OTHER_NAMES = {"data": "config.data.path", "lr": "config.method.learning_rate"}
# A word sets these together with other fields, which an override would leave behind.
_SET_BY_WORDS = {
    "method.name": "configs/online.py:er",
    "setting": "configs/openacl.py:class_il",
}


def parse(
    arguments: Sequence[str], values: flags.FlagValues, base: Mapping[str, Any] | None = None
) -> Config:
    """Parses a command line into `values`, and returns its complete config with the overrides made.

    With a `base` config, the command line has no `--config` file.
    """
    rest = list(arguments)
    if base is None:
        spec, rest = take_config(arguments)
        base = load(spec).to_dict()
    parts = {f"{group}.name": take(rest, f"--config.{group}.name")[0] for group in registry.PARTS}
    base = with_parts(base, {k: v[-1] for k, v in parts.items() if v})
    if parts["model.name"][-1:] == ["resnet"] and not take(rest, "--config.model.pretrained")[0]:
        # A pretrained backbone has that name too, but is not the network that is asked for.
        model = base.get("model", {})
        base["model"] = {"name": "resnet"} if model.get("pretrained") else model
    config = ConfigDict(complete(base))
    fields = {f"config.{field}": value for field, value in flatten(config.to_dict()).items()}
    known, rest = [*fields, *values], [_without_fraction(argument, fields) for argument in rest]
    names = [argument.partition("=")[0] for argument in rest]
    for name in names:
        if name.startswith("--"):
            _check_name(re.sub(r"^--(no(?=config))?", "", name), known)
    # The last value wins. Left alone, the values of a repeated tuple would be joined.
    rest = [a for i, a in enumerate(rest) if "=" not in a or names[i] not in names[i + 1 :]]
    argv = ["ocl-jax", *rest]
    try:
        config_flags.DEFINE_config_dict("config", config, flag_values=values, sys_argv=argv)
        leftovers = values(argv)[1:]
    except (flags.Error, SyntaxError, TypeError, KeyError) as error:
        raise UserError(str(error).strip().splitlines()[-1]) from error
    if leftovers:
        raise UserError(f"unexpected argument {leftovers[0]!r}; write options as --name=value")
    result = config.to_dict()
    if "--config.method.memory_size" in names and result["method"]["memory_size"] == 0:
        raise UserError(
            "method.memory_size must be at least 1; leave the flag out for the default, or train "
            "without a memory by configs/online.py:single"
        )
    for name in sorted(flatten(result).keys() - in_effect(result).keys()):
        if {f"--config.{name}", f"--noconfig.{name}"} & set(names):
            raise UserError(
                f"{name} applies to the ResNet that is trained from scratch; the pretrained "
                "backbone has its own shape and pixel statistics"
            )
    return result


def fraction(text: str) -> float:
    """Reads `0.03` or `8/255`, or raises `ValueError`."""
    top, slash, bottom = text.partition("/")
    if slash and not float(bottom):
        raise ValueError(text)
    return float(top) / (float(bottom) if slash else 1)


def _without_fraction(argument: str, fields: dict[str, Any]) -> str:
    name, _, value = argument.partition("=")
    if "/" in value and isinstance(fields.get(name.removeprefix("--")), float):
        with contextlib.suppress(ValueError):  # The parser reports it.
            return f"{name}={fraction(value)!r}"
    return argument


def _check_name(name: str, known: list[str]) -> None:
    if example := _SET_BY_WORDS.get(name.removeprefix("config.")):
        raise UserError(f"choose {name} with a config word, as in {example}")
    if name not in known:
        # Whole names all look alike, so compare their last parts.
        by_end = {flag.split(".")[-1]: flag for flag in reversed(known)}
        by_end |= {other: flag for other, flag in _OTHER_NAMES.items() if flag in known}
        close = difflib.get_close_matches(name.split(".")[-1], by_end, n=1, cutoff=0.7)
        hint = f"did you mean --{by_end[close[0]]}?" if close else "add --help to list them"
        raise UserError(f"there is no option --{name}; {hint}")


def take(arguments: Sequence[str], option: str) -> tuple[list[str], list[str]]:
    """Separates the values of one option from the other arguments."""
    found, rest, remaining = [], [], iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name == option:
            found.append(value if equals else next(remaining, ""))
        else:
            rest.append(argument)
    return found, rest


def take_config(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """Separates the one value of `--config` from the other arguments."""
    specs, rest = take(arguments, "--config")
    if len(specs) != 1 or not specs[0]:
        raise UserError("give one config, such as --config=configs/openacl.py")
    return specs[0], rest


def _find(file: str) -> Path:
    """Returns a config file's path: as typed, in the installed package, or in its checkout."""
    for folder in (Path(), *_HOMES):
        if (folder / file).is_file():
            return folder / file
    raise UserError(f"there is no config file {file}; the package has {', '.join(_shipped())}")


def _shipped() -> dict[str, Path]:
    home = next((home for home in _HOMES if (home / "configs").is_dir()), _HOMES[0])
    return {f"configs/{path.name}": path for path in sorted(home.glob("configs/*.py"))}


def load(spec: str) -> ConfigDict:
    """Runs the file of `FILE[:WORDS]` and calls its `get_config`, with any words."""
    file, *words = spec.split(":", 1)
    path = _find(file)
    try:
        config = _run(path, *words)
    except UnknownWord as error:
        if not (specs := " or ".join(_specs_with(error.word))):
            raise
        raise UserError(f"this config has no word {error.word!r}; it goes with {specs}") from error
    except UserError:
        raise
    except Exception as error:  # The file is the user's own code.
        place = last_place(error, [str(path)]) or file
        raise UserError(f"cannot load {place}: {type(error).__name__}: {error}") from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"{file} must have a get_config that returns an ml_collections.ConfigDict")
    return config


def _run(path: Path, *words: str) -> object:
    """Runs a config file. Its neighbours can be imported, but hide no installed module."""
    sys.path.append(folder := str(path.absolute().parent))
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        return get_config(*words) if get_config else None
    finally:
        del sys.path[-1 - sys.path[::-1].index(folder)]


def _specs_with(word: str) -> Iterator[str]:
    """Yields our config files that take a word, alone or after their successor method's word."""
    for file, path in _shipped().items():
        for words in (word, f"{path.stem}_plus,{word}"):
            with contextlib.suppress(UserError):
                _run(path, words)
                yield f"{file}:{words}"
                break
