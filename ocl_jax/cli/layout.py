"""The flags with which the model folder's verbs are told how to read folders and tables."""

import argparse

from ocl_jax.data.manifest.layout import OPTIONS

_HELP = {
    "table": "the tables or lists in a folder to read, and no other",
    "image_column": "the column of images, by name or number",
    "label_column": "the column of labels, or none to take the folders' names",
    "part_column": "the column of parts, or none",
    "train_part": "the part to learn from",
    "test_part": "the part to test on",
    "ignore": "files and folders to leave out, with commas between them",
    "allow_classes": "names that are classes though they look otherwise, such as NA",
    "no_label": "labels and folders that mean no label, such as -1",
}


def add_flags(parser: argparse.ArgumentParser, names: tuple[str, ...] = OPTIONS) -> None:
    """Adds a flag for each of these options of a `Layout`."""
    group = parser.add_argument_group("reading files; a refusal names the option that it needs")
    for name in names:
        group.add_argument(f"--{name}", metavar="NAME", help=_HELP[name])


def given_flags(given: argparse.Namespace) -> dict[str, str]:
    """Returns the options that were given."""
    return {name: value for name in OPTIONS if (value := getattr(given, name, None))}
