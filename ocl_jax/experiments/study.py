"""What a sweep runs and a report shows: cells, each a config with a place in a table."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from absl import flags as absl_flags

from ocl_jax.configuration import flags, registry
from ocl_jax.configuration.config import Config, in_effect
from ocl_jax.configuration.words import split
from ocl_jax.errors import UserError
from ocl_jax.experiments import flat_configs, names
from ocl_jax.experiments.names import Heading, Name

Axes = Mapping[str, Sequence[str]]
Overrides = tuple[tuple[str, str], ...]

_PARTS = [f"{group}.name" for group in registry.PARTS]


@dataclasses.dataclass(frozen=True)
class Setup:
    """A config as it is typed: `FILE:WORDS`, and each changed field with its value."""

    spec: str
    overrides: Overrides = ()

    @property
    def arguments(self) -> list[str]:
        """The arguments of `ocl-jax train`."""
        return [f"--config={self.spec}", *(f"--config.{k}={v}" for k, v in self.overrides)]

    @property
    def config(self) -> Config:
        """The complete config."""
        return self._loaded[0]

    @property
    def code(self) -> str:
        """The digest of the user's own code in the config, as the files are now."""
        return self._loaded[1]

    @functools.cached_property
    def _loaded(self) -> tuple[Config, str]:
        """The config and its code's digest, read at once as the next file may reuse its names."""
        config = flags.parse(self.arguments, absl_flags.FlagValues())
        return config, registry.digest_of(registry.used_by(config))

    @functools.cached_property
    def fields(self) -> flat_configs.FlatConfig:
        """The flat config that this setup's results will have."""
        return flat_configs.of_plan(self.config)

    def changed(self, overrides: Iterable[tuple[str, str]]) -> "Setup":
        """Returns the setup with these fields changed too."""
        merged = tuple((dict(self.overrides) | dict(overrides)).items())
        return self if merged == self.overrides else Setup(self.spec, merged)


class Figure(NamedTuple):
    """A paper's mean, and its standard deviation if it gives one."""

    mean: float
    deviation: float | None = None


@dataclasses.dataclass(frozen=True)
class Cell:
    """One row of one section of a table.

    Attributes:
        section: The data and the protocol, in words.
        row: The method or the variant.
        setup: Its config.
        readout: What it is scored by, if not the main readout.
        paper: The paper's figure for each metric. None has it looked up by the protocol.
    """

    section: Heading
    row: Name
    setup: Setup
    readout: str = ""
    paper: Mapping[str, Figure] | None = None

    def __str__(self) -> str:
        return f"{', '.join(self.section)}: {self.row}"


@dataclasses.dataclass(frozen=True)
class Study:
    """A recipe or a grid."""

    cells: tuple[Cell, ...]
    metrics: tuple[str, ...] = ("acc",)
    title: str = ""
    note: str = ""

    def only(self, phrases: Sequence[str]) -> "Study":
        """Returns the study with the cells that fit each phrase, or one of its `|` alternatives."""
        kept = set(range(len(self.cells)))
        for phrase in phrases:
            kept &= {index for text in phrase.split("|") for index in self._fitting(text.strip())}
        if not kept:
            raise UserError("no row fits every --only; join alternatives as --only='A|B'")
        return dataclasses.replace(self, cells=tuple(self.cells[index] for index in sorted(kept)))

    def with_splits(self) -> "Study":
        """Adds the tasks and their classes to each section's name, which parts unlike splits."""
        cells = (
            dataclasses.replace(c, section=names.with_split(c.section, c.setup.fields))
            for c in self.cells
        )
        return dataclasses.replace(self, cells=tuple(cells))

    def _fitting(self, text: str) -> list[int]:
        """Returns the indices of the named row's cells, or else of those that mention the text."""
        texts = [str(cell) for cell in self.cells]
        words = re.compile(rf"(?<![\w-]){re.escape(text)}(?![\w-])", re.IGNORECASE)
        exact = [i for i, c in enumerate(self.cells) if str(c.row).casefold() == text.casefold()]
        by_name = [i for i, name in enumerate(texts) if words.search(name)]
        specs = (split(cell.setup.spec.partition(":")[2]) for cell in self.cells)
        if found := exact or by_name or [i for i, own in enumerate(specs) if text in own]:
            return found
        raise UserError(f"--only finds no {text!r}; the rows have names like {texts[0]!r}")


def grid(specs: Sequence[str], axes: Axes) -> Study:
    """Returns a study with a cell for each config and each combination of the fields' values."""
    cells, origins = [], []
    bases = [Setup(spec) for spec in dict.fromkeys(specs)]
    for base, combinations in zip(bases, combine(bases, axes), strict=True):
        origins += [base] * len(combinations)
        for overrides in combinations:
            setup = base.changed(overrides)
            own = {k: v for k, v in overrides if k not in names.SECTION_FIELDS}
            row = Name(_name(setup)).plus(_without_paths(own))
            cells.append(Cell(names.heading(setup.fields), row, setup))
    _require_distinct(cells, origins)
    return Study(tuple(cells))


def varied(study: Study, axes: Axes) -> Study:
    """Returns a study with each cell once for each combination of the fields' values."""
    setups, cells, origins = [cell.setup for cell in study.cells], [], []
    for cell, combinations in zip(study.cells, combine(setups, axes), strict=True):
        cells += [changed(cell, overrides) for overrides in combinations]
        origins += [cell.setup] * len(combinations)
    _require_distinct(cells, origins)
    return dataclasses.replace(study, cells=tuple(cells))


def changed(cell: Cell, overrides: Overrides) -> Cell:
    """Returns a cell with other fields and their heading, and paper figures if they still apply."""
    if not overrides:
        return cell
    setup = cell.setup.changed(overrides)
    same = flat_configs.protocol(setup.fields) == flat_configs.protocol(cell.setup.fields)
    row = cell.row.plus(_without_paths(dict(overrides)))
    before, after = names.heading(cell.setup.fields), names.heading(setup.fields)
    kept = [fact for fact in cell.section if fact in after or fact not in before]
    section = (*kept, *(fact for fact in after if fact not in before))
    return Cell(section, row, setup, cell.readout, cell.paper if same else {})


def combine(setups: Sequence[Setup], axes: Axes) -> list[list[Overrides]]:
    """For each setup, the combinations of the fields that it has. Some setup must have each."""
    if "seed" in axes:
        raise UserError("give the seeds as --seeds=0,1,2")
    choices = [list(_choices(setup, axes)) for setup in setups]
    present = {name for own in choices for fields in own for name in fields}
    for name in (name for name in axes if setups and name not in present):
        named = [(k, axes[k][0]) for k in axes if k == name or k in _PARTS]
        _ = setups[0].changed(named).config  # Its error suggests a name.
    return [
        [tuple(zip(x, row, strict=True)) for x in own for row in itertools.product(*x.values())]
        for own in choices
    ]


def count(setup: Setup, axes: Axes) -> int:
    """Returns how many combinations `combine` gives a setup, without making them."""
    return sum(math.prod(map(len, fields.values())) for fields in _choices(setup, axes))


def _require_distinct(cells: Sequence[Cell], origins: Sequence[Setup]) -> None:
    """Refuses flags that erase what sets two rows apart, given each cell's setup without them."""
    earlier: dict[tuple[Heading, str], tuple[Cell, Setup]] = {}
    for cell, origin in zip(cells, origins, strict=True):
        key = cell.section, repr(sorted(cell.setup.fields.items()))
        twin, other = earlier.setdefault(key, (cell, origin))
        if other is origin:
            continue
        if erased := [name for name, v in origin.fields.items() if other.fields.get(name) != v]:
            raise UserError(
                f"the flags replace {erased[0]}, which sets the rows {twin.row.base!r} and "
                f"{cell.row.base!r} apart, so both would be one run; sweep them separately"
            )


def _choices(setup: Setup, axes: Axes) -> Iterator[dict[str, list[str]]]:
    """For each choice of named parts, the values of the fields that the setup then has."""
    parts = [[(k, name) for name in dict.fromkeys(axes[k])] for k in axes if k in _PARTS]
    for named in itertools.product(*parts):
        own = in_effect((setup.changed(named) if named else setup).config) if axes else {}
        texts = {**axes, **{k: [name] for k, name in named}}
        yield {k: _values(texts[k], own[k]) for k in axes if k in own}


def _values(texts: Sequence[str], default: object) -> list[str]:
    """Returns a field's values. Commas separate numbers and truth values, not tuples or text."""
    if isinstance(default, str | tuple):
        return list(dict.fromkeys(texts))
    return split(",".join(texts)) or [""]


def _name(setup: Setup) -> str:
    file, _, words = setup.spec.partition(":")
    said = {setup.config["data"]["name"], setup.config["setting"], setup.config["preset"]}
    own = [word for word in split(words) if word not in said]
    method = setup.config["method"]["name"]
    if Path(file).stem not in ("online", "offline") or set(own) <= {"fixmatch", "simclr"}:
        own = [method, *(word for word in own if word != method)]
    return ", ".join(own)


def _without_paths(fields: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in fields.items() if not name.endswith("path")}
