"""Sections as one CSV file, for a spreadsheet or a data frame.

The trials of a tuning are left out. The column `notes` says where a row departs from the others,
and a name that a spreadsheet would compute gets an apostrophe before it.
"""

import csv
import io
import itertools
from collections.abc import Sequence

from ocl_jax._text import as_text_cell
from ocl_jax.experiments.layout import differences, notes
from ocl_jax.experiments.tables import Section, summary
from ocl_jax.reporting.tables import DIFFERENCES

_BUDGETS = ("minutes", "core_minutes", "peak_gb", "stored_mb")
_COMPILING = ("compile_minutes", "compile_core_minutes")


def as_csv(sections: Sequence[Section]) -> str:
    """A row for each line and metric, with a number in each numeric column."""
    text = io.StringIO()
    csv.writer(text).writerow(
        [
            *("section", "row", "metric", "n", "mean", "sd", "paper", "paper_sd", "difference"),
            *("against", "against_n", "against_mean", "against_sd", *_BUDGETS, "by_seed", "notes"),
            *_COMPILING,
        ]
    )
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    for section in sections:
        other = None if section.against is None else section.lines[section.against]
        shared = notes(section)
        described = zip(section.lines, differences(section.lines), strict=True)
        for (line, departures), metric in itertools.product(described, section.metrics):
            remarks = " ".join([*shared, f"{DIFFERENCES} {departures}."] if departures else shared)
            values, paper = line.values(metric), line.paper.get(metric)
            mean, deviation = line.summary(metric)
            gaps = line.differences(other, metric) if other else []
            row: list[object] = [
                *[section.title, str(line.name), metric, len(values), mean, deviation],
                *(paper or (None, None)),
                mean - paper.mean if paper and mean is not None else None,
                *([str(other.name), len(gaps)] if other else [None, None]),
                *summary(gaps),
                *map(line.budget, _BUDGETS),
                " ".join(f"{seed}:{value:g}" for seed, value in values.items()),
                remarks if line.runs else "diverged" if line.diverged else "missing",
                *map(line.budget, _COMPILING),
            ]
            writer.writerow(round(x, 4) if isinstance(x, float) else as_text_cell(x) for x in row)
    return text.getvalue()
