"""Writes tables for a terminal, as Markdown, as LaTeX and as CSV. Names stay text in each."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence

from ocl_jax._text import inert, shown
from ocl_jax.experiments.differences import differences
from ocl_jax.experiments.layout import Grid, notes
from ocl_jax.experiments.tables import Section, summary

SUFFIXES = {".txt": "terminal", ".md": "markdown", ".tex": "latex", ".csv": "csv"}

_BUDGETS = ("minutes", "core_minutes", "peak_gb", "stored_mb")
_COMPILING = ("compile_minutes", "compile_core_minutes")
_DIFFERENCES = "Unlike the other rows:"
_LATEX = {
    **{c: f"\\{c}" for c in "&%$#_{}"},
    **{c: f"{{{c}}}" for c in "[]*"},  # A line break would take them as its own.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u0327", "`'^~\"c", strict=True))
_LATEX_START = r"""\documentclass{article}
\usepackage[margin=15mm]{geometry}
\usepackage{booktabs,graphicx}
\begin{document}"""
_LATEX_ROWS = 45  # What fits on a page.


def terminal(grids: Sequence[Grid]) -> str:
    """Aligned columns."""
    blocks = []
    for grid in grids:
        rows = [[shown(cell) for cell in row] for row in grid.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in rows
        ]
        lines += map(shown, grid.notes)
        if grid.differences:
            lines += [_DIFFERENCES, *(f"- {shown(text)}" for text in grid.differences)]
        blocks.append("\n".join([shown(grid.title), *lines]))
    return "\n\n".join(blocks) + "\n"


def markdown(grids: Sequence[Grid]) -> str:
    """GitHub's tables."""
    blocks = []
    for grid in grids:
        lines = ["| " + " | ".join(map(_markdown, row)) + " |" for row in grid.rows]
        lines.insert(1, "|---|" + "--:|" * (len(grid.rows[0]) - 1))
        blocks += [
            f"**{_markdown(grid.title)}**",
            "\n".join(lines),
            _markdown(" ".join(grid.notes)),
        ]
        if grid.differences:
            blocks += [_DIFFERENCES, "\n".join(f"- {_markdown(t)}" for t in grid.differences)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def latex(grids: Sequence[Grid]) -> str:
    """A whole document, whose tables need only booktabs and graphicx."""
    lines = [_LATEX_START]
    for grid in grids:
        header, *body = (" & ".join(map(_latex, row)) + r" \\" for row in grid.rows)
        for start in range(0, len(body), _LATEX_ROWS):
            lines += [
                "\n" + r"\begin{table}[ht]\centering",
                rf"\caption{{{_latex(' '.join([grid.title + '.', *grid.notes]))}}}",
                r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"\begin{{tabular}}{{l{'r' * (len(grid.rows[0]) - 1)}}}",
                *(r"\toprule", header, r"\midrule", *body[start : start + _LATEX_ROWS]),
                *(r"\bottomrule", r"\end{tabular}}", r"\end{table}"),
            ]
            if grid.differences and start + _LATEX_ROWS >= len(body):
                items = (rf"\item {_latex(text)}" for text in grid.differences)
                lines += [_DIFFERENCES, r"\begin{itemize}", *items, r"\end{itemize}"]
            lines.append(r"\clearpage")
    return "\n".join([*lines, "", r"\end{document}", ""])


LAYOUTS: dict[str, Callable[[Sequence[Grid]], str]] = {
    "terminal": terminal,
    "markdown": markdown,
    "latex": latex,
}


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
        other, shared = section.against, notes(section)
        described = zip(section.lines, differences(section.lines), strict=True)
        for (line, departures), metric in itertools.product(described, section.metrics):
            remarks = " ".join([*shared, f"{_DIFFERENCES} {departures}."] if departures else shared)
            values, paper = line.values(metric), line.paper.get(metric)
            mean, deviation = summary(list(values.values()))
            gaps = line.differences(other, metric) if other else []
            row: list[object] = [
                *[section.title, line.label, metric, len(values), mean, deviation],
                *(paper or (None, None)),
                mean - paper.mean if paper and mean is not None else None,
                *([other.label, len(gaps)] if other else [None, None]),
                *summary(gaps),
                *map(line.budget, _BUDGETS),
                " ".join(f"{seed}:{value:g}" for seed, value in values.items()),
                remarks if line.runs else "missing",
                *map(line.budget, _COMPILING),
            ]
            writer.writerow(round(x, 4) if isinstance(x, float) else inert(x) for x in row)
    return text.getvalue()


def _markdown(text: str) -> str:
    # An underscore inside a word marks nothing up.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", shown(text))


def _latex(text: str) -> str:
    escaped = "".join(map(_latex_character, unicodedata.normalize("NFC", shown(text))))
    return re.sub(r"(?<![\w%-])-(?=\d)", "$-$", escaped)


def _latex_character(character: str) -> str:
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return f"(U+{ord(character):04X})"  # pdfLaTeX's fonts have nothing else.
