"""Rewrites the tables of docs/results.md, and the README's plot, from the files in this folder.

    python results/update_page.py

Each table is that of the `ocl-jax sweep` command above it, between `<!-- table -->` and
`<!-- end -->`, so a command makes exactly the runs that are shown.
"""

import dataclasses
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import matplotlib

from ocl_jax.cli import report, studies
from ocl_jax.experiments import plots, recipes, tables
from ocl_jax.experiments.collect import Group, collect, matching
from ocl_jax.experiments.layout import lay_out
from ocl_jax.reporting.tables import Grid, markdown

FOLDER = Path(__file__).parent
PAGE = FOLDER.parent / "docs/results.md"
PLOT = FOLDER.parent / "docs/accuracy.png"
_PLOTTED = [
    "--config=configs/openacl.py:openacl_plus,cifar100",
    "--config=configs/openacl.py:openacl_plus,supervised,cifar100",
    "--config=configs/openacl.py:cifar100",
    "--config=configs/online.py:er,cifar100",
]

_TABLE = re.compile(
    r"(```sh\nocl-jax sweep ([^`]*)```\n\n<!-- table -->\n)(?s:.*?)(?=<!-- end -->)"
)
_COVERAGE = re.compile(r"(<!-- coverage -->\n).*?(?=<!-- end -->)", re.DOTALL)


def updated(page: str, folder: Path = FOLDER) -> tuple[str, list[Path]]:
    """The page with fresh tables, and the files that it does not show."""
    groups, unread = collect([folder])
    if unread:
        raise SystemExit("some results cannot be read")
    shown: list[Group] = []
    page = _TABLE.sub(lambda m: m[1] + _table(m[2], groups, shown), page)
    page = _COVERAGE.sub(lambda m: m[1] + _coverage(groups), page)
    paths = {run.path for group in shown for run in group.runs.values()}
    return page, sorted(set(folder.glob("**/*.json")) - paths)


def draw_plot() -> None:
    """Saves what `ocl-jax report --plots` draws as `accuracy`."""
    given, request = studies.parse(report.parser(), [".", *_PLOTTED])
    (section,) = report.arrange(given, request, collect([FOLDER])[0])[1]
    with matplotlib.rc_context(plots.STYLE):
        _, figure = next(plots.figures(section))
        figure.savefig(PLOT, bbox_inches="tight", dpi=120)


def _table(command: str, groups: Sequence[Group], shown: list[Group]) -> str:
    words = [w for word in shlex.split(command.replace("\\\n", " ")) for w in _expanded(word)]
    given, request = studies.parse(report.parser(), [".", *words])
    assert request is not None
    study = request.tuning.as_study() if request.tuning else request.study
    shown += [group for cell in study.cells for group in matching(groups, cell.setup)]
    if request.tuning:
        return markdown([*map(_tried, request.tuning.grids(groups))])
    sections = report.arrange(given, request, groups)[1]
    return markdown([lay_out(s) for s in map(_measured, sections) if s.lines])


def _expanded(word: str) -> list[str]:
    """As a shell expands `{a,b}`."""
    if not (found := re.search(r"\{(.*?)\}", word)):
        return [word]
    before, after = word[: found.start()], word[found.end() :]
    return [w for choice in found[1].split(",") for w in _expanded(before + choice + after)]


def _measured(section: tables.Section) -> tables.Section:
    return dataclasses.replace(section, lines=[line for line in section.lines if line.runs])


def _tried(grid: Grid) -> Grid:
    return dataclasses.replace(grid, rows=[r for r in grid.rows if set(r[1:]) != {"missing"}])


def _coverage(groups: Sequence[Group]) -> str:
    lines = ["| Recipe | In the paper | Cells not measured |", "|---|---|--:|"]
    for name, study in recipes.recipes().items():
        left = sum(not matching(groups, cell.setup) for cell in study.cells)
        count = f"all {left}" if left == len(study.cells) else f"{left} of {len(study.cells)}"
        lines.append(f"| `{name}` | {study.title} | {count} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    text, unshown = updated(PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(text, encoding="utf-8")
    draw_plot()
    for path in unshown:
        print(f"No command on the page makes {path.relative_to(FOLDER)}")
