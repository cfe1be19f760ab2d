"""The verbs that list and edit what a model folder holds."""

import sys
from collections.abc import Sequence
from typing import Any

from ocl_jax._text import printable
from ocl_jax.cli.parser import Parser
from ocl_jax.learner import Learner
from ocl_jax.learner.writing import csv_files
from ocl_jax.reporting.tables import aligned

_UNDO = " `ocl-jax update MODEL --rollback` undoes it."
_IMAGE = "its id, source or path as `ocl-jax images` lists them, or its original file"
_NO_SUSPECT = "No label stands out. A mistake that the model would make itself is not found."


def classes(arguments: Sequence[str]) -> None:
    """Prints a table of a model's classes."""
    parser = _parser("classes", "Lists the classes, and how many labeled images each has.")
    counts = Learner(parser.parse_args(arguments).model).counts()
    print(*aligned([("Class", "Images"), *counts.items(), ("All", sum(counts.values()))]), sep="\n")


def images(arguments: Sequence[str]) -> None:
    """Prints a model's stored images as CSV."""
    parser = _parser("images", "Lists the stored images as CSV, with where each came from.")
    parser.add_argument("classes", nargs="*", default=[], metavar="CLASS", help="only these")
    parser.add_argument(
        "--suspect", action="store_true", help="only those whose label may be wrong"
    )
    given = parser.parse_intermixed_args(arguments)
    learner = Learner(given.model)
    listed, suggestions = (
        learner.images(given.classes),
        {s.image: s.suggestion for s in learner.suspects()},
    )
    if given.suspect:
        listed = sorted(suggestions.keys() & listed, key=list(suggestions).index)
        if not listed:
            print(_NO_SUSPECT, file=sys.stderr)
    header = "id", "label", "held_out", "update", "source", "path", "suggestion"
    write = csv_files.writer(sys.stdout, header)
    for one in listed:
        places = map(csv_files.as_text_path, (one.source, one.path))
        cells = one.id, one.label, str(one.held_out).lower(), one.update or ""
        write([*cells, *places, suggestions.get(one, "")])


def rename(arguments: Sequence[str]) -> None:
    """Renames one of a model's classes."""
    parser = _parser("rename", f"Gives a class another name.{_UNDO}")
    parser.add_argument("old", metavar="OLD")
    parser.add_argument("new", metavar="NEW")
    given = parser.parse_args(arguments)
    number = Learner(given.model).rename(given.old, given.new)
    print(printable(f"Update {number}: renamed {given.old} to {given.new}."))


def merge(arguments: Sequence[str]) -> None:
    """Merges some of a model's classes into one."""
    parser = _parser("merge", f"Makes one class of several.{_UNDO}")
    parser.add_argument("classes", nargs="+", metavar="CLASS")
    parser.add_argument("--into", required=True, metavar="NAME", help="a class, or a new name")
    given = parser.parse_intermixed_args(arguments)
    print(Learner(given.model).merge(given.classes, given.into))


def remove(arguments: Sequence[str]) -> None:
    """Removes classes and images from a model, in an update that can be rolled back."""
    parser = _parser("remove", f"Removes classes or single images.{_UNDO}")
    _add_list(parser, "--class", "classes", "NAME")
    _add_list(parser, "--image", "images", "IMAGE", help=_IMAGE)
    given = parser.parse_args(arguments)
    print(Learner(given.model).remove(given.classes, given.images))


def erase(arguments: Sequence[str]) -> None:
    """Erases images from a model for good."""
    parser = _parser(
        "erase", "Removes images for good. No earlier update can then be gone back to."
    )
    parser.add_argument("images", nargs="+", metavar="IMAGE", help=_IMAGE)
    given = parser.parse_args(arguments)
    print(Learner(given.model).erase(given.images))


def corrections(arguments: Sequence[str]) -> None:
    """Prints a model's corrections as CSV."""
    parser = _parser(
        "corrections",
        "Lists as CSV the changes that updates apply to what they are given. A row without an id "
        "is about a whole class, and one without a new label leaves its class or image out.",
    )
    found = Learner(parser.parse_args(arguments).model).corrections()
    write = csv_files.writer(sys.stdout, ("update", "old", "new", "id", "source"))
    for one in found:
        source = csv_files.as_text_path(one.source)
        write([one.update, " or ".join(one.old), one.new, one.image, source])


def revoke(arguments: Sequence[str]) -> None:
    """Drops some of a model's corrections."""
    parser = _parser(
        "revoke",
        "Takes corrections back, so that later deliveries count as they stand. To restore the old "
        f"labels, then give their images again.{_UNDO}",
    )
    _add_list(parser, "--class", "classes", "NAME", help="a class's old name")
    _add_list(parser, "--image", "images", "IMAGE", help="its id, its source or its file")
    _add_list(parser, "--update", "updates", "N", type=int, help="all that this update made")
    given = parser.parse_args(arguments)
    print(Learner(given.model).revoke(given.classes, given.images, given.updates))


def _add_list(parser: Parser, flag: str, name: str, word: str, **options: Any) -> None:
    parser.add_argument(
        flag, dest=name, metavar=word, nargs="+", action="extend", default=[], **options
    )


def _parser(verb: str, description: str) -> Parser:
    parser = Parser(verb, description)
    parser.add_argument("model", metavar="MODEL", help="the model's folder")
    return parser
