"""The `data` group of a config, with its checks."""

import dataclasses

from ocl_jax import _options
from ocl_jax._options import option
from ocl_jax.errors import UserError

_EXTERNAL_POOLS = ("external", "mixed", "whole_external")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The `data` group of a config; `docs/configs.md` describes each field."""

    name: str = "digits"
    path: str = ""
    image_size: int = option(0, low=0)
    num_tasks: int = option(0, low=0)
    classes_per_task: int = option(0, low=0)
    task_sizes: tuple[int, ...] = ()
    all_classes: bool = False
    class_order: str = "listed"
    blur: float = option(0.0, low=0, high=0.9)
    domains: str = ""
    first_tasks: int = option(0, low=0)
    label_fraction: float = option(0.5, above=0, high=1)
    validation_fraction: float = option(0.0, low=0, high=0.9)
    test_fraction: float = option(1.0, above=0, high=1)
    evaluate_on: str = option("test", choices=("test", "validation"))
    unlabeled: str = option("all", choices=("all", "none", "unknown", "current", *_EXTERNAL_POOLS))
    external_name: str = ""
    external_path: str = ""

    def __post_init__(self) -> None:
        _options.check(self)
        if self.evaluate_on == "validation" and not self.validation_fraction:
            raise UserError("evaluate_on=validation needs a validation_fraction above 0")
        if (self.unlabeled in _EXTERNAL_POOLS) != bool(self.external_name):
            raise UserError(
                f"external_name goes with unlabeled={' or '.join(_EXTERNAL_POOLS)}: "
                "set both, or neither (--config.data.external_name= clears it)"
            )
        # Without a pool the path is not read, so that one command line serves every baseline.
        if self.external_path and not self.external_name and self.unlabeled != "none":
            raise UserError("external_path needs an external_name, such as custom")
        if self.task_sizes:
            self._check_task_sizes()
        if self.domains:
            self._check_domains()

    def _check_task_sizes(self) -> None:
        sizes = self.task_sizes
        if not all(type(size) is int and size > 0 for size in sizes):
            raise UserError(f"task_sizes must be whole numbers above 0, such as 6,2,2, not {sizes}")
        if self.classes_per_task:
            raise UserError("task_sizes and classes_per_task exclude each other")
        if self.num_tasks not in (0, len(sizes)):
            raise UserError(f"task_sizes has {len(sizes)} tasks, but num_tasks is {self.num_tasks}")

    def _check_domains(self) -> None:
        if self.name != "custom":
            raise UserError("domains names folders of your own; add the config word custom")
        for name in ("classes_per_task", "task_sizes", "class_order", "blur"):
            if getattr(self, name) != getattr(DataOptions, name):
                raise UserError(f"{name} does not go with domains, which decide the tasks")
