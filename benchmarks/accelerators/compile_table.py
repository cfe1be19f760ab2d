"""Prints the table of `docs/compile_check.md` from the rows that `compile_check.py --out` wrote."""

from pathlib import Path

from benchmarks.accelerators import programs
from benchmarks.accelerators.compile_check import Row, read

MEASURED = Path(__file__).parents[1] / "measured/compile_check.csv"

_FIGURES = ("kernels", "copies", "loops", "waits")
_HEADINGS = ("Case", *map(str.title, _FIGURES), "Collectives", "Most MB", "Passed")


def table(rows: list[Row]) -> str:
    """A line for each case, with the figures of its step on the oldest JAX."""
    oldest = min((row["jax"] for row in rows), key=lambda name: tuple(map(int, name.split("."))))
    lines = [_HEADINGS, ("---",) * len(_HEADINGS)]
    for case in programs.CASES:
        own = [row for row in rows if row["case"] == case]
        steps = {
            (row["target"], row["precision"]): row
            for row in own
            if (row["jax"], row["program"]) == (oldest, "step")
        }
        on_eight = steps.get(("8xh100", "bfloat16"), {})
        if own:
            lines.append(
                (
                    f"`{case}`",
                    *(steps.get(("h100", "float32"), {}).get(name, "") for name in _FIGURES),
                    on_eight.get("collectives", ""),
                    f"{max(int(row['megabytes'] or 0) for row in own):,}",
                    f"{sum(row['outcome'] == 'ok' for row in own)} of {len(own)}",
                )
            )
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


if __name__ == "__main__":
    print(table(read(MEASURED)), end="")
