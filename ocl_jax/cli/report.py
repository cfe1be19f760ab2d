"""The `report` verb."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from ocl_jax.cli import studies
from ocl_jax.cli.parser import Parser
from ocl_jax.errors import UserError, reporting_os_errors
from ocl_jax.experiments import tables
from ocl_jax.experiments.collect import Group, collect, with_seeds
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
    if given.feature_maps and not given.plots:
        raise UserError("--feature_maps needs --plots=DIR")
    groups, unread = collect(Path(place).expanduser() for place in given.places)
    if not groups and not request:
        raise UserError(f"there is no readable results.json in {', '.join(given.places)}")
    grids, sections = arrange(given, request, groups)
    for out in outs:
        text = _text(given.format or _SUFFIXES[out.suffix.lower()], grids, sections)
        with reporting_os_errors(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            out.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        _log.info("Saved as %s", out)
    if not outs:
        print(_text(given.format or "terminal", grids, sections), end="", flush=True)
    lines = [line for section in sections for line in section.lines]
    if missing := sum(not line.runs for line in lines):
        advice = "" if missing < len(lines) else "; give the sweep's own options, such as --digits"
        _log.warning("Rows without a result: %d of %d%s", missing, len(lines), advice)
    if given.plots:
        _draw(sections, Path(given.plots).expanduser(), given)
    if unread:
        raise UserError(f"the report lacks {unread} of the files, which could not be read")


def arrange(
    given: argparse.Namespace, request: studies.Request | None, groups: Sequence[Group]
) -> tuple[list[Grid], list[tables.Section]]:
    """Any tuning's tables, and the sections with the columns that the options ask for."""
    if given.seeds:
        trials = request.tuning.seeds if request and request.tuning else ()
        groups = with_seeds(groups, [*studies.seeds(given.seeds, "--seeds"), *trials])
    grids, sections = request.tables(groups) if request else ([], tables.of_groups(groups))
    return grids, studies.with_columns(given, sections)


def parser() -> Parser:
    """The verb's options."""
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
    add("--plots", metavar="DIR", help="draw the figures into this folder, as PNG and PDF")
    add("--feature_maps", action="store_true", help="also map features; needs the checkpoints")
    return made


def _text(kind: str, grids: Sequence[Grid], sections: Sequence[tables.Section]) -> str:
    if kind == "csv":
        return as_csv(sections)
    return LAYOUTS[kind]([*grids, *map(lay_out, sections)])


def _draw(sections: Sequence[tables.Section], folder: Path, given: argparse.Namespace) -> None:
    from ocl_jax.experiments import feature_map, plots  # Matplotlib is slow to load.

    with reporting_os_errors(folder):
        saved = plots.save_all(sections, folder)
        if given.feature_maps:
            maps = feature_map.save_all(sections, folder, studies.data_paths(given.data))
            if not maps:
                _log.warning("No feature map was drawn; one needs a checkpoint with proxies.")
            saved += maps
    _log.info("Figures saved in %s, each as PNG and PDF: %d", folder, len(saved))
