"""What each field of a config means, read from the `Attributes` of its class's docstring."""

import dataclasses
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import docstring_parser

from ocl_jax.configuration.config import group_class
from ocl_jax.configuration.options import RunOptions

_WIDTH = 100
_OF_ANY_NAME = "The name of this part. The config file and its words choose it."


def own_descriptions(cls: type) -> dict[str, str]:
    """The fields that a class's own docstring describes, each in one line."""
    parsed = docstring_parser.parse(cls.__doc__ or "")
    return {p.arg_name: " ".join((p.description or "").split()) for p in parsed.params}


def descriptions(cls: type) -> dict[str, str]:
    """The descriptions of a dataclass's fields, with their choices. A subclass's come first."""
    found = {k: v for base in reversed(cls.__mro__) for k, v in own_descriptions(base).items()}
    for field in dataclasses.fields(cls):
        if choices := field.metadata.get("choices"):
            listed = ", ".join(f"`{choice}`" for choice in choices)
            found[field.name] = f"{found.get(field.name, '')} Choices: {listed}.".strip()
    return found


def described(config: Mapping[str, Any]) -> Iterator[tuple[str, Any, str]]:
    """Each field of a complete config: its dotted name, its value and its description, if any."""
    top = descriptions(RunOptions)
    for group, fields in config.items():
        if not isinstance(fields, Mapping):
            yield group, fields, top[group]
            continue
        texts = {"name": _OF_ANY_NAME} | descriptions(group_class(config, group))
        for name, value in fields.items():
            yield f"{group}.{name}", value, texts.get(name, "")


def as_help(config: Mapping[str, Any]) -> str:
    """A complete config as flags, each above its description."""
    lines = []
    for name, value, text in described(config):
        lines.append(f"  --config.{name}={value}")
        lines += [f"      {line}" for line in textwrap.wrap(text.replace("`", ""), _WIDTH - 6)]
    return "\n".join(lines)
