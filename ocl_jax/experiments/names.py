"""The names of a table's rows and sections. They are records, and become text when shown."""

import dataclasses
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from ocl_jax._text import counted
from ocl_jax.data.scenarios.class_splits import split_in_words
from ocl_jax.reporting.summary import scenario_in_words

DATA_TITLES = {
    "digits": "The digits",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "tiny_imagenet": "Tiny-ImageNet",
    "stanford_cars": "Stanford Cars",
}
SECTION_FIELDS = (
    *("data.name", "setting", "preset"),
    *("data.label_fraction", "data.first_tasks", "data.evaluate_on", "data.test_fraction"),
    *("scenario.name", "data.blur"),
)

Heading = tuple[str, ...]
"""The facts that a section's rows share, such as `("CIFAR-100", "Task-IL", "20% labels")`."""


@dataclasses.dataclass(frozen=True)
class Name:
    """A row's method or variant, and the config fields that set the row apart.

    >>> str(Name("er").plus({"method.epochs": 2, "model.blocks": (1, 1)}))
    'er (epochs=2, model.blocks=(1, 1))'
    """

    base: str
    fields: tuple[tuple[str, str], ...] = ()

    def plus(self, fields: Mapping[str, Any]) -> "Name":
        """Returns the name with these fields too."""
        return Name(self.base, (*self.fields, *((k, str(v)) for k, v in fields.items())))

    def less(self, fields: Container[tuple[str, str]]) -> "Name":
        """Returns the name without these fields."""
        return Name(self.base, tuple(field for field in self.fields if field not in fields))

    def __str__(self) -> str:
        return f"{self.base} ({listed(self.fields)})" if self.fields else self.base


def listed(fields: Iterable[tuple[str, str]]) -> str:
    """Returns config fields as text. The method's own fields lose their prefix."""
    return ", ".join(f"{key.removeprefix('method.')}={value}" for key, value in fields)


def common(lists: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    """Returns the items that every list has, in the order of the first list."""
    return tuple(item for item in lists[0] if all(item in other for other in lists))


def heading(fields: Mapping[str, Any]) -> Heading:
    """Returns the data and the setting of a flat config, in words."""
    name, first = fields["data.name"], fields.get("data.first_tasks")
    share = fields.get("data.test_fraction", 1)
    parts = [
        DATA_TITLES.get(name, name),
        *scenario_in_words(fields),
        f"{100 * fields['data.label_fraction']:g}% labels",
        "" if fields["preset"] in ("paper", name) else f"the preset {fields['preset']}",
        f"{100 * share:g}% of the test images" if share < 1 else "",
        f"the first {counted(first, 'task')}" if first else "",
        "validation images" if fields["data.evaluate_on"] == "validation" else "",
    ]
    return tuple(filter(None, parts))


def with_split(parts: Heading, fields: Mapping[str, Any]) -> Heading:
    """Returns a heading that ends in a flat config's tasks and classes, if those are known."""
    data = {key.removeprefix("data."): value for key, value in fields.items()}
    if fields.get("scenario.name", "usual") != "usual" or not (split := split_in_words(data)):
        return parts
    return (*(part for part in parts if part not in (split, f"{data['num_tasks']} tasks")), split)
