"""The `data` group of a config, with its checks."""

import dataclasses

from ocl_jax import _options
from ocl_jax._options import option
from ocl_jax.data.manifest.layout import Layout
from ocl_jax.errors import UserError

_EXTERNAL_POOLS = ("external", "mixed", "whole_external")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions(Layout):
    """The data set, and how it is divided into tasks.

    Attributes:
        name: The data set. A config word such as `cifar100` sets it.
        path: Your copy of the data. If it is empty, the data set is downloaded.
        image_size: Resize the images to a square of this side. 0 keeps the data set's size.
        num_tasks: The number of tasks. 0 chooses it so that about the protocol's usual number of
            classes is learned.
        classes_per_task: The number of classes in each task. 0 chooses it in the same way.
        task_sizes: The number of classes in each of some unequal tasks, such as `50,10,10`.
        all_classes: Choose the counts that are left at 0 so that the tasks cover every class, with
            unequal tasks if need be.
        class_order: The order in which classes arrive: `listed`, `random`, `icarl`, or a list of
            the classes' names or numbers.
        blur: The share of each class's labeled images that is dealt to the other tasks, for blurry
            task boundaries.
        domains: The folders in `data.path` that are the tasks of a domain-incremental run, or
            `all`.
        first_tasks: Stop after this many tasks, with everything else as in the whole run. 0 runs
            all tasks.
        label_fraction: The share of each learned class's training images that keep their label.
        validation_fraction: The share of the labeled images that is held out from training.
        test_fraction: Score only this share of each class's test images. They are the same for
            every seed.
        evaluate_on: `validation` scores the held-out images in place of the test images, for
            tuning.
        unlabeled: Which images form the unlabeled pool. `all` takes the images that lost their
            label and those of the unknown classes, which no task teaches. `unknown` takes only the
            latter. `current` gives each task the unlabeled images of its own classes. `external`
            takes as many images as `all` from another data set, if it has enough, and
            `whole_external` all of that set. `mixed` is `all` plus a quarter as many external
            images.
        external_name: The other data set of an external pool. Its images are resized to match.
        external_path: Your copy of that other data set. Any other images are read as `custom`.
    """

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

    def without_pool(self) -> "DataOptions":
        """Returns these options with no unlabeled images."""
        return dataclasses.replace(self, unlabeled="none", external_name="", external_path="")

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
