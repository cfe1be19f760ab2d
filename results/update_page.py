"""Rewrites the tables of the README and the docs, and the README's plot, from this folder's files.

    python results/update_page.py

A table between `<!-- table -->` and `<!-- end -->` is that of the `ocl-jax sweep` command above it,
so a command makes exactly the runs that are shown. One after `<!-- summary NAME -->` is laid out in
`summaries.toml`.
"""

import dataclasses
import re
import shlex
import statistics
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib

from ocl_jax.cli import report, studies
from ocl_jax.experiments import plots, recipes, tables
from ocl_jax.experiments.collect import Group, collect, matching
from ocl_jax.experiments.layout import lay_out, spread
from ocl_jax.reporting.tables import Grid, markdown

FOLDER = Path(__file__).parent
PAGES = [FOLDER.parent / name for name in ("README.md", "docs/results.md", "docs/appendix.md")]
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
_SUMMARY = re.compile(r"(<!-- summary (\w+) -->\n).*?(?=<!-- end -->)", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class _Runs:
    """What a cell of `summaries.toml` can say of one config's runs, as in `{name.acc}`."""

    line: tables.Line

    def __getattr__(self, metric: str) -> str:
        if not (values := self.line.values(metric)):
            raise SystemExit(f"summaries.toml asks for {metric}, which those runs do not have")
        return spread(*tables.summary(list(values.values())))

    @property
    def seeds(self) -> int:
        return len(self.line.runs)

    @property
    def minutes(self) -> int:
        return round(self.line.budget("core_minutes") or self.line.budget("minutes"))


def updated(folder: Path = FOLDER) -> tuple[dict[Path, str], list[Path]]:
    """The pages with fresh tables, and the files that no command on them makes."""
    groups, unread = collect([folder])
    if unread:
        raise SystemExit("some results cannot be read")
    shown: list[Group] = []
    pages, summaries = {}, _summaries(groups)
    for path in PAGES:
        page = path.read_text(encoding="utf-8")
        page = _TABLE.sub(lambda m: m[1] + _table(m[2], groups, shown), page)
        page = _SUMMARY.sub(lambda m: m[1] + summaries[m[2]], page)
        pages[path] = _COVERAGE.sub(lambda m: m[1] + _coverage(groups), page)
    paths = {run.path for group in shown for run in group.runs.values()}
    return pages, sorted(set(folder.glob("**/*.json")) - paths)


def draw_plot() -> None:
    """Saves what `ocl-jax report --plots` draws as `accuracy`."""
    given, request = studies.parse(report.parser(), [".", *_PLOTTED])
    (section,) = report.arrange(given, request, collect([FOLDER])[0])[1]
    with matplotlib.rc_context(plots.STYLE):
        _, figure = next(plots.figures(section))
        figure.savefig(PLOT, bbox_inches="tight", dpi=120)


def _summaries(groups: Sequence[Group]) -> dict[str, str]:
    layout = tomllib.loads((FOLDER / "summaries.toml").read_text(encoding="utf-8"))
    runs = {name: _Runs(_line(config, groups)) for name, config in layout["runs"].items()}
    return {
        name: table.format(**runs, gain=_gains(table, runs))
        for name, table in layout["tables"].items()
    }


def _line(config: str, groups: Sequence[Group]) -> tables.Line:
    """The results of a config that is written as in a recipe: `FILE:WORDS FIELD=VALUE ...`."""
    spec, *fields = config.split()
    words = [f"--config=configs/{spec}", *(f"--config.{field}" for field in fields)]
    (section,) = report.arrange(*studies.parse(report.parser(), [".", *words]), groups)[1]
    (line,) = section.lines
    if not line.runs:
        raise SystemExit(f"summaries.toml needs a result of {config}")
    return line


def _gains(table: str, runs: Mapping[str, _Runs]) -> dict[str, str]:
    """For each `{gain[A-B]}`, the mean difference in accuracy over the seeds that both have."""
    pairs = re.findall(r"\{gain\[(\w+)-(\w+)]", table)
    gains = {f"{a}-{b}": runs[a].line.differences(runs[b].line, "acc") for a, b in pairs}
    return {pair: f"{statistics.fmean(values):+z.1f}" for pair, values in gains.items()}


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
    texts, unshown = updated()
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")
    draw_plot()
    for path in unshown:
        print(f"No command in the docs makes {path.relative_to(FOLDER)}")
