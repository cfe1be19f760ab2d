"""MkDocs hooks: the pages that come from the code, and links that lead out of `docs/`.

The Markdown files link to each other and to source files as they lie in the repository, so they
can be read there too. The site gets a page for each such source file.
"""

import importlib
import inspect
import pkgutil
import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

import ocl_jax
from ocl_jax import _options
from ocl_jax.configuration import config as configs
from ocl_jax.configuration.descriptions import descriptions, own_descriptions
from ocl_jax.configuration.options import RunOptions
from ocl_jax.methods import METHODS

ROOT = Path(__file__).parents[1]
_MOVED = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}
_LINK = re.compile(r"(?<=\]\()(?!https?:|#)[^)#]+")


def on_files(files: Files, config: Any) -> Files:
    """Adds the pages from the top of the repository, and the source files that pages link to."""
    for source in [*_MOVED, *(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]:
        for target in _LINK.findall((ROOT / source).read_text(encoding="utf-8")):
            path = _resolved(source, target)
            if _place(path).startswith("source/") and _place(path) not in files.src_uris:
                files.append(File.generated(config, _place(path), content=_content(path)))
    for source, page in _MOVED.items():
        files.append(File.generated(config, page, abs_src_path=str(ROOT / source)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Fills the reference pages in, and points each link at its target's place in the site."""
    name = page.file.src_uri
    if name.startswith("source/"):
        return markdown
    source = next((old for old, new in _MOVED.items() if new == name), f"docs/{name}")
    markdown = _LINK.sub(lambda link: _place(_resolved(source, link[0])), markdown)
    generate = {"fields.md": field_tables, "api.md": api_directives}.get(name, str)
    return f"{markdown}\n{generate()}"


def field_tables() -> str:
    """A table for each group of a config, and for each class of method that has options."""
    parts = [_table("## Top level", RunOptions, "")]
    parts += [_table(f"## {group}", cls, f"{group}.") for group, cls in configs.GROUPS.items()]
    parts.append(
        _table("## model, if its name is fast", configs.OUR_PARTS["model"]["fast"], "model.")
    )
    moving = configs.OUR_PARTS["readout"]["moving_means"]
    parts.append(_table("## readout, if its name is moving_means", moving, "readout."))
    parts.append("## method\n\nA method has the fields of its class and of all classes it extends.")
    ancestry = (base for cls in METHODS.values() for base in reversed(cls.__mro__[:-1]))
    parts += [_table(f"### {cls.__name__}", cls, "method.") for cls in dict.fromkeys(ancestry)]
    return "\n\n".join(parts)


def api_directives() -> str:
    """Has mkdocstrings describe each module that has an `__all__`."""
    names = [module.name for module in pkgutil.iter_modules(ocl_jax.__path__, "ocl_jax.")]
    public = [name for name in names if hasattr(importlib.import_module(name), "__all__")]
    return "\n\n".join(f"::: {name}\n    options: {{show_root_heading: true}}" for name in public)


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
