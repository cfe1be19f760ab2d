"""Finds the folder of each domain, for domain-incremental tasks."""

from pathlib import Path

from ocl_jax._files import path_of
from ocl_jax._options import suggestion
from ocl_jax.data.labels.naming import sort_names
from ocl_jax.data.scenarios.class_orders import entries
from ocl_jax.data.scenarios.options import DataOptions
from ocl_jax.data.sources.parts import is_divided
from ocl_jax.errors import MissingDataError, UserError, reporting_os_errors


def domain_folders(options: DataOptions) -> dict[str, Path]:
    """The folders in `data.path` that `data.domains` names, in its order; with `all`, by name."""
    if not options.path:
        raise MissingDataError("The domains must be folders of a data set;")
    root = path_of(options.path)
    with reporting_os_errors(root):
        found = sort_names(p.name for p in root.iterdir() if p.is_dir() and p.name[0] not in "._@")
    names = list(found) if options.domains == "all" else entries(options.domains)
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
    if not names:
        raise UserError(f"{options.path} needs a folder for each domain, and has none")
    if options.num_tasks not in (0, len(names)):
        raise UserError(f"there are {len(names)} domains, but num_tasks is {options.num_tasks}")
    return {name: root / name for name in names}
