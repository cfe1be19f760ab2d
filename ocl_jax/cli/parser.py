"""The parser of every verb but `train`, whose flags are those of ml_collections."""

import argparse
import re
from typing import NoReturn

from ocl_jax._options import suggestion
from ocl_jax.errors import UserError


class HelpShown(Exception):
    """Ends a verb that has printed its help."""


class Parser(argparse.ArgumentParser):
    """Raises where `argparse` would exit, and takes no abbreviations."""

    def __init__(self, verb: str, description: str) -> None:
        super().__init__(
            f"ocl-jax {verb}",
            description=description,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def error(self, message: str) -> NoReturn:
        """Raises `UserError`."""
        unknown = re.match(r"unrecognized arguments: (--[^=\s]+)", message)
        hint = unknown and suggestion(unknown[1], self._option_string_actions)
        raise UserError(message + (hint or "; add --help to list the options"))

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        """Raises `HelpShown`."""
        raise HelpShown
