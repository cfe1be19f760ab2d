"""What `first_half_hour.py` runs, in the order in which it matters."""

import dataclasses
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.accelerators import cases

STAGES = ("first_steps", "speed", "openacl", "cil_qud", "rcil_qud", "tables")

ROOT = Path(__file__).absolute().parents[2]
_COMMAND = (sys.executable, "-c", "import sys, ocl_jax.cli; sys.exit(ocl_jax.cli.main())")
# Compiling takes minutes and timing seconds, so a group's cases compile together.
_SPEED_CASES = {
    "steps": [
        f"{x}_step" for x in ("openacl", "openacl_plus", "er", "fast", "cil_qud", "rcil_qud")
    ],
    "inference": ["evaluation", "pgd", "query", "kmeans"],
    "run": ["run"],
}
# Each recipe's rows that need no other data than CIFAR.
_RECIPES = {
    "openacl-table1": "CIFAR-10|CIFAR-100",
    "openacl-table2": "CIFAR-100",
    "qud-table1": "CIFAR-10|CIFAR-100",
    "qud-table2": "CIFAR-10|CIFAR-100",
}
_TINY = ("model.width=4", "model.blocks=1", "data.first_tasks=2", "method.epochs=1")


@dataclasses.dataclass(frozen=True)
class Job:
    """A command, which runs in the work folder.

    Attributes:
        stage: One of `STAGES`.
        name: Unique within its stage.
        command: It continues where it was stopped, or is short.
        suffix: If given, what it prints is a result, and is kept in a file of this kind.
        lacks: Why it cannot run here, if so.
    """

    stage: str
    name: str
    command: tuple[str, ...]
    suffix: str = ""
    lacks: str = ""

    @property
    def title(self) -> str:
        """Its name among all jobs."""
        return f"{self.stage}/{self.name}"


def jobs(data: Path, miniature: bool) -> Iterator[Job]:
    """All jobs. None of them downloads anything: one whose data is not in `data` lacks it."""

    def lacking(*names: str) -> str:
        missing = [name for name in names if not miniature and not (data / name).exists()]
        return f"it needs --data with {' and '.join(missing)}" if missing else ""

    tiny = tuple(f"--config.{field}" for field in _TINY)

    def train(stage: str, name: str, spec: str, main: str, pool: str = "") -> Job:
        paths = {"path": main, "external_path": pool}
        own = [f"--config.data.{field}={data / name}" for field, name in paths.items() if name]
        words = [main, *[pool] * (pool == "imagenet32")]
        flags = tiny if miniature else own
        config = f"--config=configs/{spec}{'digits' if miniature else ','.join(words)}"
        needs = filter(None, (main, pool))
        return Job(stage, name, (*_COMMAND, "train", config, *flags), lacks=lacking(*needs))

    for case in ["openacl"] if miniature else cases.METHOD_CASES:
        command = _script("accelerators.first_steps", case, *["--miniature"] * miniature)
        yield Job("first_steps", case, command, ".json")

    no_torch = "" if importlib.util.find_spec("torch") else "PyTorch is not installed"
    for name, group in ({"kmeans": ["kmeans"]} if miniature else _SPEED_CASES).items():
        option = f"--data={data / 'cifar100'}" if name == "run" else "--together"
        command = _script("training.speed", "--cases", *group, option)
        lacks = no_torch or lacking(*["cifar100"] * (name == "run"))
        yield Job("speed", name, command, ".md", lacks)

    yield train("openacl", "openacl", "openacl.py:", "cifar100")
    yield train("openacl", "openacl_plus", "openacl.py:openacl_plus,", "cifar100")
    pool = "imagenet32" if (data / "imagenet32").exists() else "cifar100"
    yield train("cil_qud", "cil_qud", "cil_qud.py:", "cifar10", pool)
    yield train("rcil_qud", "rcil_qud", "rcil_qud.py:", "cifar10", pool)

    for recipe, only in list(_RECIPES.items())[: 1 if miniature else None]:
        rows = ["--only=Single", "--digits", *tiny] if miniature else [f"--only={only}"]
        own = [] if miniature else [f"--data={data}"]
        command = *_COMMAND, "sweep", f"--recipe={recipe}", "--seeds=0", *rows, *own
        yield Job("tables", recipe, command, lacks=lacking("cifar10", "cifar100"))


def _script(name: str, *arguments: str) -> tuple[str, ...]:
    return sys.executable, "-m", f"benchmarks.{name}", *arguments
