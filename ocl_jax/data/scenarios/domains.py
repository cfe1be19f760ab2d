"""Finds the folder of each domain, for domain-incremental tasks."""

import re
from pathlib import Path

from ocl_jax._files import path_of
from ocl_jax._options import suggestion
from ocl_jax.data.files import is_archive_name
from ocl_jax.data.parts import is_divided
from ocl_jax.data.scenarios.class_orders import entries
from ocl_jax.data.scenarios.options import DataOptions
from ocl_jax.errors import MissingDataError, UserError, reporting_os_errors


def domain_folders(options: DataOptions) -> dict[str, Path]:
    """The folders in `data.path` that `data.domains` names, in its order; with `all`, by name."""
    if not options.path:
        raise MissingDataError("The domains must be folders of a data set;")
    root = path_of(options.path)
    if root.is_file():
        raise UserError(f"{options.path} is a file; unpack it, and give the folder of the domains")
    with reporting_os_errors(root):
        found = _candidates(root)
        while len(found) == 1 and options.domains == "all" and (root / found[0]).is_dir():
            root /= found[0]  # A wrapper, as unpacking leaves one.
            found = _candidates(root)
        lists = sorted(path.name for path in root.iterdir() if path.suffix in (".txt", ".csv"))
    found = [name for name in found if not options.ignores(name)]
    names = found if options.domains == "all" else entries(options.domains)
    if unread := [n for n in lists if n.startswith(tuple(names)) and not options.ignores(n)]:
        raise UserError(
            f"{unread[0]} lies beside the domains, whose parts and labels come from inside their "
            f"folders; move it into its domain's, or say {options.flag('ignore', *unread)}"
        )
    for name in names:
        if not (root / name).exists():
            hint = suggestion(name, found) or f"; it has {', '.join(found) or 'none'}"
            raise UserError(f"{options.path} has no folder for the domain {name!r}{hint}")
    if options.domains == "all" and is_divided(names):
        raise UserError(
            f"{options.path} is divided into {' and '.join(names)}; it needs a folder for each "
            "domain, with any such parts inside those"
        )
    if len(set(names)) < len(names):
        raise UserError("data.domains names a domain twice")
    if len(names) < 2:
        raise UserError(f"{options.path} needs a folder for each domain, and at least two domains")
    if options.num_tasks not in (0, len(names)):
        raise UserError(f"there are {len(names)} domains, but num_tasks is {options.num_tasks}")
    return {name: root / name for name in names}


def _candidates(root: Path) -> list[str]:
    """Returns the folders in `root` or, without any, its packed data sets, with s2 before s10."""
    visible = [path for path in root.iterdir() if path.name[0] not in "._@"]
    packed = (p.name for p in visible if p.suffix == ".npz" or is_archive_name(p.name))
    names = [path.name for path in visible if path.is_dir()] or list(packed)
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(12), name))
