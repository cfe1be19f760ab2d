"""The figures and verdicts that the templates' sentences are made of."""

import dataclasses
import functools
import hashlib
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from ocl_jax._text import counted, slug
from ocl_jax.experiments import recipes, tables
from ocl_jax.experiments.collect import Group, Run, matching
from ocl_jax.experiments.layout import spread
from ocl_jax.experiments.names import Name
from ocl_jax.experiments.study import Cell, Setup, Study

ABSENT = "not measured"
OUTDATED = Path(__file__).with_name("outdated.txt")
_NOISE, _ENOUGH_SEEDS = 2.0, 3


def mark(runs: Iterable[Run]) -> str:
    """Returns a dagger if the code of one of these runs has changed since."""
    return "†" * bool(outdated() & {digest(run.path) for run in runs})


def digest(path: Path) -> str:
    """Returns the name by which `outdated.txt` lists a result's file."""
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def outdated() -> set[str]:
    """Returns the digests of the results that `python -m tests.first_steps` has marked."""
    return set(OUTDATED.read_text(encoding="utf-8").split())


@dataclasses.dataclass(frozen=True)
class Score:
    """One metric of one config, over its stored seeds. In a template, `score.bwt` is another."""

    line: tables.Line
    metric: str = "acc"

    def __getitem__(self, metric: str) -> "Score":
        return Score(self.line, metric)

    def __bool__(self) -> bool:
        return bool(self.line.runs)

    def __str__(self) -> str:
        return spread(*self.line.summary(self.metric)) + self.mark if self.values else ABSENT

    @property
    def values(self) -> dict[int, float]:
        """The metric by seed."""
        if self and not self.line.values(self.metric):
            raise ValueError(f"the runs of {self.line.name} have no {self.metric}")
        return self.line.values(self.metric)

    @property
    def mean(self) -> float:
        """The mean over the seeds."""
        return statistics.fmean(self.values.values())

    @property
    def paper(self) -> float | None:
        """The published figure, if the protocol is the paper's."""
        figure = self.line.paper.get(self.metric)
        return figure.mean if figure else None

    @property
    def mark(self) -> str:
        """The dagger of a result that is out of date."""
        return mark(self.line.runs.values())

    @property
    def counted(self) -> str:
        """The figure with its number of seeds."""
        return f"{self} ({counted(len(self.values), 'seed')})" if self else ABSENT

    @property
    def best_readout(self) -> "Score":
        """The accuracy of the head, the discriminant or the moving means, whichever is highest."""
        metrics = ("acc", "discriminant_acc", "moving_means_acc")
        scores = [self[metric] for metric in metrics if self.line.values(metric)]
        return max(scores, key=lambda one: one.mean, default=self)

    @property
    def stored(self) -> str:
        """The size of what the method keeps between tasks."""
        return f"{self.line.budget('stored_mb'):.0f} MB" if self else ABSENT


def gap(first: Score, second: Score) -> str:
    """Returns the first score less the second, over the seeds that both have, and their number."""
    if not (pairs := _pairs(first, second)):
        return ABSENT
    mean = statistics.fmean(a - b for a, b in pairs)
    is_open = abs(mean) < _NOISE and len(pairs) < _ENOUGH_SEEDS
    seeds = counted(len(pairs), "seed") + (", so open" if is_open else "")
    return f"{mean:+z.1f}{first.mark or second.mark} ({seeds})"


def verdict(difference: float, seeds: int, needed: float, noise: float = _NOISE) -> str:
    """Says whether a difference reaches what a claim needs, or is too small to tell."""
    if abs(difference) < noise and seeds < _ENOUGH_SEEDS:
        return "open"
    return "holds" if difference >= needed else "fails"


def leads(claim: str, first: Score, second: Score, paper: float = 0, noise: float = _NOISE) -> str:
    """Returns a table's row for the claim that one score is above another.

    Args:
        claim: In words.
        first: The score that should be higher.
        second: The other.
        paper: The published difference, if the scores do not carry published figures.
        noise: The least difference that counts with fewer than three seeds.
    """
    if first.paper is not None and second.paper is not None:
        paper = first.paper - second.paper
    published = f"{paper:+.1f}" if paper else ""
    if not (pairs := _pairs(first, second)):
        return _row(claim, "untested", "", published, 0)
    a, b = map(statistics.fmean, zip(*pairs, strict=True))
    needed = min(_NOISE, paper / 2) if paper > 0 else _NOISE
    here = f"{a - b:+z.1f}{first.mark or second.mark} ({a:z.1f} against {b:z.1f})"
    return _row(claim, verdict(a - b, len(pairs), needed, noise), here, published, len(pairs))


def reaches(claim: str, score: Score) -> str:
    """Returns a table's row for the claim that a score is at most 2 points below the paper's."""
    if not score:
        return _row(claim, "untested", "", f"{score.paper:.1f}", 0)
    found = verdict(score.mean - score.paper, len(score.values), -_NOISE)
    return _row(claim, found, str(score), f"{score.paper:.1f}", len(score.values))


def short_name(group: Group) -> str:
    """Returns a folder's name for a config that no table names."""
    own = hashlib.sha256(repr(sorted(group.fields.items())).encode()).hexdigest()[:8]
    return f"{slug(group.fields['method.name'])}-{slug(group.fields['data.name'])}-{own}"


def for_templates(groups: Sequence[Group]) -> Mapping[str, Callable]:
    """Returns the functions by which a template gets its figures from these results."""

    def score(cell: Cell) -> Score:
        (section,) = tables.of_study(Study((cell,)), groups)
        (line,) = section.lines
        return Score(line)

    def run(config: str) -> Score:
        """The accuracy of a config that is written as `FILE:WORDS FIELD=VALUE ...`."""
        return score(Cell((), Name(config), _setup(config)))

    def best_baseline(recipe: str, section: str) -> Score:
        """The most accurate baseline of a table that has a result. Joint is only a bound."""
        cells = recipes.find(recipe).only([section]).cells
        rivals = [c for c in cells if not c.row.base.startswith(("Joint", "OpenACL"))]
        measured = [score(cell) for cell in rivals if matching(groups, cell.setup)]
        none = Score(tables.Line(Name("none"), {}, {}))
        return max(measured, key=lambda one: one.mean, default=none)

    return {one.__name__: one for one in (run, best_baseline, gap, leads, reaches)}


@functools.cache
def _setup(config: str) -> Setup:
    spec, *fields = config.split()
    return Setup(f"configs/{spec}", tuple(field.partition("=")[::2] for field in fields))


def _pairs(first: Score, second: Score) -> list[tuple[float, float]]:
    return [(a, second.values[seed]) for seed, a in first.values.items() if seed in second.values]


def _row(claim: str, found: str, here: str, paper: str, seeds: int) -> str:
    return f"| {claim} | **{found}** | {here} | {paper} | {seeds or ''} |"
