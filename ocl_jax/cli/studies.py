"""The options that `sweep` and `report` share: which rows and columns, and where the data is."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ocl_jax._options import suggestion
from ocl_jax.cli.parser import Parser
from ocl_jax.configuration.words import split
from ocl_jax.data.catalog import CATALOG, look_up
from ocl_jax.errors import UserError
from ocl_jax.experiments import recipes, study, tables
from ocl_jax.experiments.collect import Group
from ocl_jax.experiments.names import Name
from ocl_jax.experiments.tuning import Tuning
from ocl_jax.reporting.tables import Grid

FIELDS_HELP = """
--config.FIELD=VALUE changes a field in every config that has it, and --tune.FIELD=VALUE picks its
best value on validation images. Repeat either for more values; numbers may also be joined by
commas, as in --tune.method.learning_rate=0.01,0.05."""

_AXES = ("--config.", "--tune.")
_MOST_RUNS = 20_000


@dataclasses.dataclass(frozen=True)
class Request:
    """A study, and its tuning if any."""

    study: study.Study
    tuning: Tuning | None

    def tables(self, groups: Sequence[Group]) -> tuple[list[Grid], list[tables.Section]]:
        """Returns any tuning's tables, and the study's sections with the winners' settings."""
        if not self.tuning:
            return [], tables.of_study(self.study, groups)
        chosen, undecided = self.tuning.winners(groups)
        sections = tables.of_study(chosen, groups)
        # Without a winner they have no config, so no result is theirs.
        left = dataclasses.replace(chosen, cells=tuple(undecided), note="No trial has finished.")
        return self.tuning.grids(groups), sections + tables.of_study(left, [])


def add_options(parser: Parser) -> None:
    """Adds the options that `sweep` and `report` share, other than config fields."""
    add = parser.add_argument
    many: dict[str, Any] = {"action": "append", "default": []}
    add("--recipe", metavar="NAME", help="a table or figure of a paper, such as openacl-table1")
    add("--config", metavar="FILE[:WORDS]", help="a config of the grid; may be repeated", **many)
    add(
        "--only",
        metavar="TEXT",
        help="keep the rows with this in their name; A|B for either",
        **many,
    )
    add("--digits", action="store_true", help="use the digits in place of the data")
    add("--tune_seeds", default="100", metavar="LIST", help="the seeds of the trials (100)")
    add("--tune_tasks", type=int, default=0, metavar="N", help="the tasks of a trial (0: all)")
    add("--data", metavar="DIR|NAME=PATH", help="a folder of data sets by name, or one set", **many)
    add("--metrics", default="", metavar="LIST", help="such as acc,bwt,fwt (the recipe's, or acc)")
    add("--against", metavar="ROW", help="also give each seed's difference from this row")
    add("--columns", default="", metavar="LIST", help=f"of {','.join(tables.COLUMNS)}; or none")
    add("--rename", metavar="ROW=NAME", help="give a row another name; may be repeated", **many)


def with_columns(given: argparse.Namespace, sections: list[tables.Section]) -> list[tables.Section]:
    """Returns the sections as `--metrics`, `--columns`, `--rename` and `--against` ask."""
    columns = split(given.columns.lower()) or tables.COLUMNS
    for column in set(columns) - {*tables.COLUMNS, "none"}:
        hint = suggestion(column, tables.COLUMNS) or f"; they are {', '.join(tables.COLUMNS)}"
        raise UserError(f"there is no column {column!r}{hint}, and --metrics chooses the figures")
    if metrics := split(given.metrics):
        sections = tables.with_metrics(sections, metrics)
    shown = [dataclasses.replace(s, lines=list(s.lines), columns=columns) for s in sections]
    for pair in given.rename:
        row, name = _row_and_name(sections, pair)
        for section, index in zip(shown, tables.find_row(sections, row), strict=True):
            if index is not None:
                section.lines[index] = dataclasses.replace(section.lines[index], name=Name(name))
    if not given.against:
        return shown
    has_old_name = any(section.find(given.against) is not None for section in sections)
    found = tables.find_row(sections if has_old_name else shown, given.against)
    return [dataclasses.replace(s, against=i) for s, i in zip(shown, found, strict=True)]


def _row_and_name(sections: Sequence[tables.Section], pair: str) -> tuple[str, str]:
    """Splits `ROW=NAME` where a row's name ends, since both sides may hold equals signs."""
    cuts = [(pair[:i].strip(), pair[i + 1 :].strip()) for i, c in enumerate(pair[:-1]) if c == "="]
    if not cuts:
        raise UserError(f"write --rename as ROW=NAME, not {pair!r}")
    return next((c for c in cuts if any(s.find(c[0]) is not None for s in sections)), cuts[-1])


def parse(parser: Parser, arguments: Sequence[str]) -> tuple[argparse.Namespace, Request | None]:
    """Returns the parsed options, and the study that they request, if any."""
    axes: dict[str, dict[str, list[str]]] = {prefix: {} for prefix in _AXES}
    for argument in (argument for argument in arguments if argument.startswith(_AXES)):
        name, equals, value = argument.partition("=")
        if not equals:
            raise UserError(f"write {name} as {name}=VALUE")
        prefix, _, field = name.partition(".")
        axes[f"{prefix}."].setdefault(field, []).append(value)
    given = parser.parse_intermixed_args([a for a in arguments if not a.startswith(_AXES)])
    fields, tuned = axes.values()
    if given.recipe and given.config:
        raise UserError("--recipe and --config exclude each other")
    if not (given.recipe or given.config):
        if fields or tuned or given.only or given.digits:
            raise UserError("fields, --only and --digits need a --recipe or a --config")
        return given, None
    if both := fields.keys() & tuned.keys():
        raise UserError(f"{min(both)} is given with both --config. and --tune.; keep one")
    trial_seeds = seeds(given.tune_seeds, "--tune_seeds")
    if given.recipe:
        chosen = recipes.find(given.recipe).only(given.only)
        bases = [cell.setup for cell in chosen.cells]
    else:
        bases = [study.Setup(spec) for spec in set(given.config)]
    # Counted before the configs are made, which takes minutes for a sweep of this size.
    runs, repeats = 0, len(seeds(given.seeds or "0", "--seeds"))
    for base in bases:
        trials = study.count(base, tuned) * len(trial_seeds) if tuned else 0
        runs += study.count(base, fields) * (repeats + trials)
    if runs > _MOST_RUNS:
        raise UserError(
            f"this sweep has {runs:,} runs, which is more than {_MOST_RUNS:,}; split it"
        )
    chosen = chosen if given.recipe else study.grid(given.config, fields).only(given.only)
    chosen = recipes.on_digits(chosen) if given.digits else chosen
    chosen = (study.varied(chosen, fields) if given.recipe else chosen).with_splits()
    return given, Request(
        chosen, Tuning(chosen, tuned, trial_seeds, given.tune_tasks) if tuned else None
    )


def seeds(text: str, option: str) -> list[int]:
    """Reads a list such as `0,1,2`."""
    words = split(text)
    if not words or not all(w.isdecimal() and len(w) < 11 and int(w) < 2**31 for w in words):
        raise UserError(f"{option} must be whole numbers such as 0,1,2, not {text!r}")
    return list(dict.fromkeys(map(int, words)))


def data_paths(places: Sequence[str]) -> dict[str, str]:
    """The absolute path of each data set that `--data` gives."""
    paths: dict[str, str] = {}
    for place in places:
        name, equals, path = place.partition("=")
        if equals and not Path(place).exists():
            look_up(name)
            found = {name: Path(path).expanduser()}
            if not path or not found[name].exists():
                raise UserError(f"the data path {path} does not exist")
        else:
            folder = Path(place).expanduser()
            found = {name: folder / name for name in CATALOG if (folder / name).exists()}
            if not found and folder.name in CATALOG and folder.exists():
                found = {folder.name: folder}
            if not found:
                raise UserError(
                    f"{place} holds nothing named after a data set, such as cifar100; "
                    "give one set as --data=NAME=PATH"
                )
        paths |= {name: str(path.absolute()) for name, path in found.items() if name != "digits"}
    return paths
