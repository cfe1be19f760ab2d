"""Reads `--config=FILE:WORDS` and its `--config.FIELD=VALUE` overrides."""

import re
import runpy
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

import ocl_jax
from ocl_jax._options import suggestion
from ocl_jax.errors import UserError
from ocl_jax.training.config import flatten


def parse(arguments: Sequence[str], values: flags.FlagValues) -> dict[str, Any]:
    """Parses a command line into `values`, and returns its config with the overrides made."""
    spec, rest = _take_config(arguments)
    file, *words = spec.split(":", 1)
    config = _load(file, words)
    fields = flatten(config.to_dict())
    for name in (argument.partition("=")[0] for argument in rest if argument.startswith("--")):
        field = re.sub(r"^--(no)?config\.", "", name)
        if field == "method.name":
            raise UserError("choose the method with a config word, as in configs/online.py:er")
        if field not in fields and name[2:] not in values:
            known = [*(f"--config.{field}" for field in fields), *(f"--{flag}" for flag in values)]
            same_end = [
                flag for flag in known if flag.endswith("." + name.lstrip("-").split(".")[-1])
            ]
            hint = f"; did you mean {same_end[0]}?" if same_end else suggestion(name, known)
            raise UserError(f"there is no option {name}{hint}")
    argv = ["ocl-jax", *rest]
    try:
        config_flags.DEFINE_config_dict("config", config, flag_values=values, sys_argv=argv)
        leftovers = values(argv)[1:]
    except (flags.Error, SyntaxError, TypeError, KeyError) as error:
        raise UserError(str(error).strip().splitlines()[-1]) from error
    if leftovers:
        raise UserError(f"unexpected argument {leftovers[0]!r}; write options as --name=value")
    return config.to_dict()


def _take_config(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """Separates the value of `--config` from the other arguments."""
    specs, rest, remaining = [], [], iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name == "--config":
            specs.append(value if equals else next(remaining, ""))
        else:
            rest.append(argument)
    if len(specs) != 1 or not specs[0]:
        raise UserError("give one config, such as --config=configs/openacl.py")
    return specs[0], rest


def _find(file: str) -> Path:
    """Looks as typed, then in the installed package, then in the checkout that holds it."""
    package = Path(ocl_jax.__file__).parent
    for folder in (Path(), package, package.parent):
        if (folder / file).is_file():
            return folder / file
    shipped = [path for folder in (package, package.parent) for path in folder.glob("configs/*.py")]
    names = ", ".join(sorted(f"configs/{path.name}" for path in shipped))
    raise UserError(f"there is no config file {file}; the package has {names}")


def _load(file: str, words: list[str]) -> ConfigDict:
    """Calls the file's `get_config`, with the words if a colon was typed."""
    path = _find(file)
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config(*words) if get_config else None
    except UserError:
        raise
    except Exception as error:  # The file is the user's own code.
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise UserError(f"cannot load {file}{line}: {type(error).__name__}: {error}") from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"{file} must have a get_config that returns an ml_collections.ConfigDict")
    return config
