"""Rewrites the table of `docs/compile_check.md` from the rows of `compile_check.py --out`."""

import re
from pathlib import Path

from benchmarks.accelerators import programs
from benchmarks.accelerators.compile_check import Row, read

MEASURED = Path(__file__).parents[1] / "measured/compile_check.csv"
PAGE = Path(__file__).parents[2] / "docs/compile_check.md"

_FIGURES = ("kernels", "copies", "loops", "waits")
_FIGURES_OF = "0.11.2"


def table(rows: list[Row]) -> str:
    """A line for each case: the figures of its step, and how its programs fared with each JAX."""
    versions = sorted({row["jax"] for row in rows}, key=lambda v: tuple(map(int, v.split("."))))
    headings = ("Case", *map(str.title, _FIGURES), "Most MB", *(f"JAX {v}" for v in versions))
    lines = [headings, ("---",) * len(headings)]
    for case in programs.CASES:
        if own := [row for row in rows if row["case"] == case]:
            step = next((r for r in own if (r["jax"], r["program"]) == (_FIGURES_OF, "step")), {})
            figures = (step.get(name, "") for name in _FIGURES)
            megabytes = max(int(row["megabytes"] or 0) for row in own)
            passed = (_passed([row for row in own if row["jax"] == v]) for v in versions)
            lines.append((f"`{case}`", *figures, f"{megabytes:,}", *passed))
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _passed(rows: list[Row]) -> str:
    passed = sum(row["outcome"] == "ok" for row in rows)
    return f"{passed} of {len(rows)}" if rows else "Not checked"


if __name__ == "__main__":
    PAGE.write_text(re.sub(r"(?m)(^\|.*\n)+", table(read(MEASURED)), PAGE.read_text(), count=1))
