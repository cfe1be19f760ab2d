"""Writes the pages of the docs site into `build/pages`, from which Zensical builds it.

    python docs/site_pages.py && zensical serve

The Markdown files link to each other and to source files as they lie in the repository, so they
can be read there too. The site gets a page for each such source file, and the two reference pages
are filled in from the code.
"""

import importlib
import inspect
import pkgutil
import posixpath
import re
import shutil
import sys
from pathlib import Path

import ocl_jax
from ocl_jax import _options
from ocl_jax.configuration import config as configs
from ocl_jax.configuration.descriptions import descriptions, own_descriptions
from ocl_jax.configuration.options import RunOptions
from ocl_jax.methods import METHODS

ROOT = Path(__file__).parents[1]
_MOVED = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}
_LINK = re.compile(r"(?<=\]\()(?!https?:|#)[^)#]+")


def main() -> None:
    """Replaces `build/pages`."""
    folder = ROOT / "build/pages"
    shutil.rmtree(folder, ignore_errors=True)
    for name, text in pages().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    shutil.copy(ROOT / "docs/site.css", folder)


def pages() -> dict[str, str]:
    """Returns the text of each of the site's pages, by its path there."""
    found = {}
    for source in [*_MOVED, *(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]:
        text = (ROOT / source).read_text(encoding="utf-8")
        paths = {target: _resolved(source, target) for target in _LINK.findall(text)}
        found[_place(source)] = _LINK.sub(lambda link, paths=paths: _place(paths[link[0]]), text)
        for path in paths.values():
            if _place(path).startswith("source/"):
                found[_place(path)] = _content(path)
    found["fields.md"] += f"\n{field_tables()}\n"
    found["api.md"] += f"\n{api_directives()}\n"
    return found


def field_tables() -> str:
    """A table for each group of a config, and for each class of method that has options."""
    parts = [_table("## Top level", RunOptions, "")]
    parts += [_table(f"## {group}", cls, f"{group}.") for group, cls in configs.GROUPS.items()]
    parts.append(
        _table("## model, if its name is fast", configs.OUR_PARTS["model"]["fast"], "model.")
    )
    low_rank = configs.OUR_PARTS["adapter"]["low_rank"]
    parts.append(_table("## adapter, if its name is low_rank", low_rank, "adapter."))
    moving = configs.OUR_PARTS["readout"]["moving_means"]
    parts.append(_table("## readout, if its name is moving_means", moving, "readout."))
    parts.append("## method\n\nA method has the fields of its class and of all classes it extends.")
    ancestry = (base for cls in METHODS.values() for base in reversed(cls.__mro__[:-1]))
    parts += [_table(f"### {cls.__name__}", cls, "method.") for cls in dict.fromkeys(ancestry)]
    return "\n\n".join(parts)


def api_directives() -> str:
    """Has mkdocstrings describe each module that has an `__all__`."""
    targets = []
    for found in pkgutil.iter_modules(ocl_jax.__path__, "ocl_jax."):
        module = importlib.import_module(found.name)
        if hasattr(module, "__all__"):
            # mkdocstrings takes a function named like its file, such as `pgd`, for that file.
            hidden = [name for name in module.__all__ if f"{found.name}.{name}" in sys.modules]
            targets += [found.name, *(f"{found.name}.{name}.{name}" for name in hidden)]
    return "\n\n".join(f"::: {name}\n    options: {{show_root_heading: true}}" for name in targets)


def _table(heading: str, cls: type, prefix: str) -> str:
    """The fields that the class itself adds or changes. One that it inherits is described above."""
    lines = [heading, "", inspect.getdoc(cls).splitlines()[0]]
    if prefix == "method.":
        if names := [f"`{name}`" for name, method in METHODS.items() if method is cls]:
            lines.append(f"Its `method.name` is {' or '.join(names)}.")
        if bases := [b.__name__ for b in cls.__bases__ if b is not object]:
            lines.append(f"It extends {' and '.join(f'[{b}](#{b.lower()})' for b in bases)}.")
    texts, own, rows = descriptions(cls), own_descriptions(cls), []
    for name, default in _options.defaults(cls).items():
        if name in inspect.get_annotations(cls) and name != "class_il":  # `setting` decides it.
            text = texts[name] if name in own else "Inherited, with this default."
            rows.append(f"| `{prefix}{name}` | `{default!r}` | {text} |")
    header = ["", "| Field | Default | Meaning |", "|---|---|---|"]
    return "\n".join(lines + (header + rows if rows else []))


def _resolved(source: str, target: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(source), target))


def _place(path: str) -> str:
    """Where a file of the repository is in the site."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return _MOVED.get(path, f"source/{path}" + ("" if path.endswith(".ipynb") else ".md"))


def _content(path: str) -> str:
    """A source file as a page. A notebook stays as it is, to be downloaded."""
    text = (ROOT / path).read_text(encoding="utf-8")
    if path.endswith(".ipynb"):
        return text
    return f"# `{path}`\n\n````{Path(path).suffix[1:]}\n{text}\n````\n"


if __name__ == "__main__":
    main()
