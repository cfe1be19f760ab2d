"""The `report` verb."""

import argparse
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ocl_jax._text import slug
from ocl_jax.cli import studies
from ocl_jax.cli.parser import Parser
from ocl_jax.errors import UserError, reporting_os_errors
from ocl_jax.experiments import names, tables
from ocl_jax.experiments.collect import Group, collect, matching
from ocl_jax.experiments.layout import lay_out
from ocl_jax.experiments.spreadsheet import as_csv
from ocl_jax.reporting.tables import LAYOUTS, Grid

_DESCRIPTION = f"""\
Gives the mean and the standard deviation over the seeds of each config, beside the paper's figure
where the protocol is the paper's. With a sweep's --recipe or --config it shows that sweep's table,
with its missing rows; otherwise everything that it finds.
{studies.FIELDS_HELP}
"""
_SUFFIXES = {".txt": "terminal", ".md": "markdown", ".tex": "latex", ".csv": "csv"}
_log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    """Prints or writes the tables, and draws any plots."""
    given, request = studies.parse(parser(), arguments)
    outs = [Path(out).expanduser() for out in given.out]
    for out in outs:
        if out.suffix.lower() not in _SUFFIXES:
            raise UserError(f"--out must end in one of {', '.join(_SUFFIXES)}, not {out.name}")
    if (given.feature_maps or given.plot_against) and not given.plots:
        raise UserError("--feature_maps and --plot_against need --plots=DIR")
    trial_seeds = request.tuning.seeds if request and request.tuning else ()
    seeds = [*studies.seeds(given.seeds, "--seeds"), *trial_seeds] if given.seeds else []
    groups, unread = collect([Path(place).expanduser() for place in given.places], seeds)
    grids, sections = arrange(given, request, groups)
    lines = [line for section in sections for line in section.lines]
    missing = sum(not (line.runs or line.diverged) for line in lines)
    # A tuning's trials are results too. An empty table must not replace a file of earlier results.
    trials = request.tuning.as_study().cells if request and request.tuning else ()
    if missing == len(lines) and not any(matching(groups, cell.setup) for cell in trials):
        advice = "; give the sweep's own options, such as --digits" if groups else ""
        raise UserError(f"no row has a result in {', '.join(given.places)}{advice}")
    for out in outs:
        text = _text(given.format or _SUFFIXES[out.suffix.lower()], grids, sections)
        with reporting_os_errors(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            out.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        _log.info("Saved as %s", out)
    if not outs:
        print(_text(given.format or "terminal", grids, sections), end="", flush=True)
    if missing:
        _log.warning("Rows without a result: %d of %d", missing, len(lines))
    if given.plots:
        _draw(sections, Path(given.plots).expanduser(), given)
    if unread:
        raise UserError(f"the report lacks {unread} of the files, which could not be read")


def arrange(
    given: argparse.Namespace, request: studies.Request | None, groups: Sequence[Group]
) -> tuple[list[Grid], list[tables.Section]]:
    """Returns any tuning's tables, and the sections with the columns that the options ask for."""
    grids, sections = request.tables(groups) if request else ([], tables.of_groups(groups))
    return grids, _keyed(studies.with_columns(given, sections), given.label or given.recipe or "")


def _keyed(sections: Sequence[tables.Section], label: str) -> list[tables.Section]:
    """Names each section after the report, and after what its heading alone says."""
    keys: list[str] = []
    for section in sections:
        shared = names.common([one.heading for one in sections])
        own = " ".join(part for part in section.heading if part not in shared)
        key = "-".join(filter(None, [slug(label), slug(own)])) or slug(section.heading[0])
        keys.append(f"{key}-{len(keys) + 1}" if key in keys else key)
    return [dataclasses.replace(s, key=key) for s, key in zip(sections, keys, strict=True)]


def parser() -> Parser:
    """Returns the parser of `ocl-jax report`."""
    made = Parser("report", _DESCRIPTION)
    add = made.add_argument
    add("places", nargs="+", metavar="DIR", help="folders to search for results, or their files")
    studies.add_options(made)
    add("--seeds", metavar="LIST", help="only these (all)")
    add("--format", choices=list(_SUFFIXES.values()), help="(that of --out, or terminal)")
    add(
        "--out",
        action="append",
        default=[],
        metavar="FILE",
        help="a .txt, .md, .tex or .csv file; may be repeated",
    )
    add("--label", metavar="NAME", help="begins LaTeX labels and plots' names (the recipe's name)")
    add("--plots", metavar="DIR", help="draw the figures into this folder, as PNG and PDF")
    add("--plot_against", metavar="FIELD", help="also plot each metric against this config field")
    add("--feature_maps", action="store_true", help="also map features; needs the checkpoints")
    return made


def _text(kind: str, grids: Sequence[Grid], sections: Sequence[tables.Section]) -> str:
    if kind == "csv":
        return as_csv(sections)
    return LAYOUTS[kind]([*grids, *map(lay_out, sections)])


def _draw(sections: Sequence[tables.Section], folder: Path, given: argparse.Namespace) -> None:
    from ocl_jax.experiments import feature_map, plots  # Matplotlib is slow to load.

    def named() -> Iterator[tuple[str, str, Any]]:
        field, label = given.plot_against, slug(given.label or given.recipe or "")
        measured = (m for s in sections for m in s.metrics if any(x.values(m) for x in s.lines))
        for metric in dict.fromkeys(measured) if field else ():
            name = f"{metric} by {field.rpartition('.')[2]}"
            yield label, name, plots.sensitivity(sections, field, metric)
        for section in sections:
            yield from ((section.key, *pair) for pair in plots.figures(section))
            if given.feature_maps:
                maps = list(feature_map.figures(section, studies.data_paths(given.data)))
                if not maps:
                    _log.warning("No feature map was drawn; one needs a checkpoint with proxies.")
                yield from ((section.key, *pair) for pair in maps)

    with reporting_os_errors(folder):
        count = plots.save_all(named(), folder)
    _log.info("Figures saved in %s, each as PNG and PDF: %d", folder, count)
