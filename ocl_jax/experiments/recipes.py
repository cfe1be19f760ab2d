"""The papers' tables and figures as studies. `papers.toml` holds them, and says how to read it."""

import dataclasses
import functools
import importlib.resources
import tomllib
from collections.abc import Mapping
from typing import Any

from ocl_jax._options import suggestion
from ocl_jax.configuration.words import split
from ocl_jax.errors import UserError
from ocl_jax.experiments import flat_configs
from ocl_jax.experiments.names import DATA_TITLES, Name
from ocl_jax.experiments.study import Cell, Figure, Setup, Study
from ocl_jax.presets.benchmarks import BACKBONES

# The digits have one pool, and too few classes for more tasks.
_NOT_FOR_DIGITS = ("imagenet32", "tasks10", "tasks20")


@functools.cache
def recipes() -> dict[str, Study]:
    """Every recipe, by its name."""
    text = (importlib.resources.files(__package__) / "papers.toml").read_text(encoding="utf-8")
    return {name: _study(entry) for name, entry in tomllib.loads(text).items()}


def find(name: str) -> Study:
    """The recipe of this name, in any case."""
    known = {key.casefold(): study for key, study in recipes().items()}
    if name.casefold() not in known:
        hint = suggestion(name, recipes()) or "; `ocl-jax sweep --list` names them"
        raise UserError(f"there is no recipe {name!r}{hint}")
    return known[name.casefold()]


def on_digits(study: Study) -> Study:
    """Returns a study with the digits in place of its data, and without the paper's figures."""
    cells = tuple(
        dataclasses.replace(
            cell,
            section=(f"The digits in place of {cell.section[0]}", *cell.section[1:]),
            setup=_on_digits(cell.setup),
            paper={},
        )
        for cell in study.cells
    )
    # Sections that differed only in their data are now the same.
    sections: dict[tuple[tuple[Name, Setup], ...], list[Cell]] = {}
    for title in dict.fromkeys(cell.section for cell in cells):
        own = [cell for cell in cells if cell.section == title]
        sections.setdefault(tuple((cell.row, cell.setup) for cell in own), own)
    kept = tuple(cell for own in sections.values() for cell in own)
    return dataclasses.replace(study, cells=kept, note="")


def paper_figures(run: flat_configs.FlatConfig) -> Mapping[str, Figure]:
    """What the papers report for a run's main readout, if its protocol is theirs."""
    if run["preset"] != "paper" or run["data.evaluate_on"] != "test":
        return {}
    return _by_protocol(run["data.name"]).get(flat_configs.protocol(run), {})


@functools.cache
def _by_protocol(data: str) -> dict[Any, dict[str, Figure]]:
    figures: dict[Any, dict[str, Figure]] = {}
    for cell in (cell for study in recipes().values() for cell in study.cells):
        if cell.paper and not cell.readout and data in split(cell.setup.spec.partition(":")[2]):
            key = flat_configs.protocol(cell.setup.fields)
            figures[key] = {**cell.paper, **figures.get(key, {})}
            figures[key].pop("step_ms", None)  # Misleading without its recipe's note.
    return figures


def _study(entry: dict[str, Any]) -> Study:
    metrics, cells = tuple(entry["metrics"]), []
    for index, (section, shared) in enumerate(entry["sections"]):
        for row, own, *rest in entry["rows"]:
            listed = rest[0].split()[index * len(metrics) :] if rest else []
            texts = dict(zip(metrics, listed, strict=False))
            if "x" not in texts.values():
                paper = {
                    metric: Figure(*map(float, text.split("±")))
                    for metric, text in texts.items()
                    if text != "-"
                }
                setup = _setup(f"{shared} {own}")
                cells.append(
                    Cell(tuple(section.split(", ")), Name(row), setup, "".join(rest[1:]), paper)
                )
    title = f"{entry['source']}. {entry['title']}"
    return Study(tuple(cells), metrics, title, entry.get("note", ""))


@functools.cache
def _setup(text: str) -> Setup:
    """Reads a file with any words, further words, and fields, in any order."""
    words: list[str] = []
    file, overrides = "", []
    for token in text.split():
        field, equals, value = token.partition("=")
        if equals:
            overrides.append((field, value))
        elif ".py" in token:
            file, _, own = token.partition(":")
            words = [*split(own), *words]
        else:
            words += split(token)
    return Setup(f"configs/{file}:{','.join(words)}", tuple(overrides))


@functools.cache
def _on_digits(setup: Setup) -> Setup:
    file, _, words = setup.spec.partition(":")
    dropped = (*DATA_TITLES, *_NOT_FOR_DIGITS, "fast", "adapted", *BACKBONES)
    kept = [word for word in split(words) if word not in dropped]
    fields = dict(setup.overrides)
    fields.pop("method.memory_size", None)  # It would hold every digit.
    if "data.external_name" in fields:
        fields["data.external_name"] = "digits"
    if (anchors := fields.get("method.memory_per_class", "")).isdecimal():
        fields["method.memory_per_class"] = str(max(1, int(anchors) // 12))  # Classes are small.
    return Setup(f"{file}:{','.join([*kept, 'digits'])}", tuple(fields.items()))
