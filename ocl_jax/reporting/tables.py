"""Writes tables for a terminal, as Markdown and as LaTeX. Names stay text in each."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Container, Iterable, Sequence

from ocl_jax._text import printable

DIFFERENCES = "Unlike the other rows:"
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
    "Δ": r"$\Delta$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u0327", "`'^~\"c", strict=True))
_LATEX_START = r"""\documentclass{article}
\usepackage[margin=15mm]{geometry}
\usepackage{booktabs,graphicx}
\begin{document}"""
_LATEX_ROWS = 45  # What fits on a page.


@dataclasses.dataclass(frozen=True)
class Grid:
    """A table of text. The first row is the header, and the first column has the rows' names.

    `differences` has an entry for each row, or set of rows, that departs from most of the others.
    `bold` has the row and the column of each cell that stands out, where the format allows it.
    `key` is a short name, of letters, digits and hyphens, for the LaTeX label.
    """

    title: str
    rows: list[list[str]]
    notes: list[str]
    differences: Sequence[str] = ()
    bold: Container[tuple[int, int]] = ()
    key: str = ""

    def cells(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        """The rows, escaped, with each bold cell in place of the `%s` of `bold`."""
        return [
            [(bold if (r, c) in self.bold else "%s") % escape(x) for c, x in enumerate(row)]
            for r, row in enumerate(self.rows)
        ]


def aligned(rows: Iterable[Sequence[object]], left: Container[int] = (0,)) -> list[str]:
    """The lines of a table for a terminal. The columns in `left` are text, the others numbers.

    >>> aligned([["Name", "n"], ["er", 10]])
    ['Name   n', 'er    10']
    """
    columns = []
    for number, column in enumerate(zip(*rows, strict=True)):
        cells = [printable(str(cell)) for cell in column]
        pad, width = str.ljust if number in left else str.rjust, max(map(len, cells))
        columns.append([pad(cell, width) for cell in cells])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def terminal(grids: Sequence[Grid]) -> str:
    """Returns tables as aligned columns of text."""
    blocks = []
    for grid in grids:
        lines = [*aligned(grid.rows), *map(printable, grid.notes)]
        if grid.differences:
            lines += [DIFFERENCES, *(f"- {printable(text)}" for text in grid.differences)]
        blocks.append("\n".join([printable(grid.title), *lines]))
    return "\n\n".join(blocks) + "\n"


def markdown(grids: Sequence[Grid]) -> str:
    """Returns tables in GitHub's Markdown."""
    blocks = []
    for grid in grids:
        lines = ["| " + " | ".join(row) + " |" for row in grid.cells(_markdown, "**%s**")]
        lines.insert(1, "|---|" + "--:|" * (len(grid.rows[0]) - 1))
        blocks += [
            f"**{_markdown(grid.title)}**",
            "\n".join(lines),
            _markdown(" ".join(grid.notes)),
        ]
        if grid.differences:
            blocks += [DIFFERENCES, "\n".join(f"- {_markdown(t)}" for t in grid.differences)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def latex(grids: Sequence[Grid]) -> str:
    """Returns tables as a whole LaTeX document, which needs only booktabs and graphicx."""
    lines = [_LATEX_START]
    for grid in grids:
        header, *body = (" & ".join(row) + r" \\" for row in grid.cells(_latex, r"\textbf{%s}"))
        for start in range(0, len(body), _LATEX_ROWS):
            lines += [
                "\n" + r"\begin{table}[ht]\centering",
                rf"\caption{{{_latex(' '.join([grid.title + '.', *grid.notes]))}}}",
                *([rf"\label{{tab:{grid.key}}}"] if grid.key and not start else []),
                r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"\begin{{tabular}}{{l{'r' * (len(grid.rows[0]) - 1)}}}",
                *(r"\toprule", header, r"\midrule", *body[start : start + _LATEX_ROWS]),
                *(r"\bottomrule", r"\end{tabular}}", r"\end{table}"),
            ]
            if grid.differences and start + _LATEX_ROWS >= len(body):
                items = (rf"\item {_latex(text)}" for text in grid.differences)
                lines += [DIFFERENCES, r"\begin{itemize}", *items, r"\end{itemize}"]
            lines.append(r"\clearpage")
    return "\n".join([*lines, "", r"\end{document}", ""])


LAYOUTS: dict[str, Callable[[Sequence[Grid]], str]] = {
    "terminal": terminal,
    "markdown": markdown,
    "latex": latex,
}


def _markdown(text: str) -> str:
    # An underscore inside a word marks nothing up.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def _latex(text: str) -> str:
    escaped = "".join(map(_latex_character, unicodedata.normalize("NFC", printable(text))))
    return re.sub(r"(?<![\w%-])-(?=\d)", "$-$", escaped)


def _latex_character(character: str) -> str:
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return f"(U+{ord(character):04X})"  # pdfLaTeX's fonts have nothing else.
