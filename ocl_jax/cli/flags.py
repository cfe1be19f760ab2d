"""Reads `--config=FILE:WORDS` and its `--config.FIELD=VALUE` overrides."""

import re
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
    fields = flatten(_parse(flags.FlagValues(), spec, []))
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
    return _parse(values, spec, rest)


def _take_config(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """Separates `--config`, which must be parsed before its overrides wherever it was typed."""
    specs, rest, remaining = [], [], iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name == "--config":
            specs.append(value if equals else next(remaining, ""))
        else:
            rest.append(argument)
    if len(specs) != 1 or not specs[0]:
        raise UserError("give one config, such as --config=configs/openacl.py")
    file, colon, words = specs[0].partition(":")
    return f"{_find(file)}{colon}{words}", rest


def _find(file: str) -> Path:
    """Looks as typed, then in the installed package, then in the checkout that holds it."""
    package = Path(ocl_jax.__file__).parent
    for folder in (Path(), package, package.parent):
        if (folder / file).is_file():
            return folder / file
    shipped = [path for folder in (package, package.parent) for path in folder.glob("configs/*.py")]
    names = ", ".join(sorted(f"configs/{path.name}" for path in shipped))
    raise UserError(f"there is no config file {file}; the package has {names}")


def _parse(values: flags.FlagValues, spec: str, rest: list[str]) -> dict[str, Any]:
    argv = ["ocl-jax", f"--config={spec}", *rest]
    config = config_flags.DEFINE_config_file("config", flag_values=values, sys_argv=argv)
    try:
        leftovers = values(argv)[1:]
    except (flags.Error, SyntaxError, AttributeError, KeyError, NameError, ImportError) as error:
        # A config file's own error arrives with its traceback, whose last line is the cause.
        cause = str(error).strip().splitlines()[-1]
        raise UserError(cause if rest else f"cannot load the config {spec}: {cause}") from error
    if leftovers:
        raise UserError(f"unexpected argument {leftovers[0]!r}; write options as --name=value")
    if not isinstance(config.value, ConfigDict):
        raise UserError(f"get_config in {spec} must return an ml_collections.ConfigDict")
    return config.value.to_dict()
