"""What `first_half_hour.py` runs, in the order in which it matters."""

import dataclasses
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.accelerators import cases
from ocl_jax.models.pretrained.files import needs_download

STAGES = ("headline", "first_steps", "speed", "openacl", "adapted", "cil_qud", "rcil_qud", "tables")
PART = "cifar100_part"
"""The folder of `pack.py`'s images, within `--data`."""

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
        prints_result: Whether to keep what it prints. A run leaves a `results.json` instead.
        lacks: Why it cannot run here, if so.
        on_cpu: Whether it must leave the accelerator alone.
    """

    stage: str
    name: str
    command: tuple[str, ...]
    prints_result: bool = False
    lacks: str = ""
    on_cpu: bool = False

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

    def first_steps(stage: str, case: str) -> Job:
        command = _script("accelerators.first_steps", case, *["--miniature"] * miniature)
        return Job(stage, f"{case}_values", command, True)

    def speed(stage: str, name: str, *arguments: str, lacks: str = "") -> Job:
        lacks = lacks if importlib.util.find_spec("torch") else "PyTorch is not installed"
        return Job(stage, name, _script("training.speed", "--cases", *arguments), True, lacks)

    # PyTorch's compiler takes minutes, so the headline's comparisons are with eager PyTorch alone.
    part = data / (PART if (data / PART).exists() else "cifar100")
    no_part = "" if part.exists() else f"it needs --data with {PART} or cifar100"
    images = ("--config=configs/openacl.py:cifar100", f"--config.data.path={part}")
    if miniature:
        images = (*(("--config=configs/openacl.py",) if no_part else images), *tiny)
    yield first_steps("headline", "openacl")
    yield speed("headline", "openacl_step", "openacl_step", "--eager", "--together")

    def whole_run(name: str, on_cpu: bool) -> Job:
        command = (*_COMMAND, "train", *images, f"--workdir=runs/{name}")
        return Job("headline", name, command, lacks="" if miniature else no_part, on_cpu=on_cpu)

    yield whole_run("openacl_run", on_cpu=False)
    yield speed("headline", "cil_qud_step", "cil_qud_step", "--eager", "--together")
    yield speed("headline", "openacl_run_time", "run", "--eager", f"--data={part}", lacks=no_part)
    yield whole_run("openacl_run_on_cpu", on_cpu=True)

    for case in ["er"] if miniature else cases.METHOD_CASES:
        if case != "openacl":
            yield first_steps("first_steps", case)

    for name, group in ({"kmeans": ["kmeans"]} if miniature else _SPEED_CASES).items():
        option = f"--data={data / 'cifar100'}" if name == "run" else "--together"
        yield speed("speed", name, *group, option, lacks=lacking(*["cifar100"] * (name == "run")))

    yield train("openacl", "openacl", "openacl.py:", "cifar100")
    yield train("openacl", "openacl_plus", "openacl.py:openacl_plus,", "cifar100")
    for word in ("dinov2_small", "vit_b16")[: 1 if miniature else None]:
        name, job = (
            cases.BACKBONES[word],
            train("adapted", word, f"frozen.py:ranpac,adapted,{word},", "cifar100"),
        )
        if miniature:  # A pretrained backbone takes none of the ResNet's fields.
            command = (
                *(x for x in job.command if x not in tiny[:2]),
                "--config.model.input_size=28",
            )
            job = dataclasses.replace(job, command=command)
        yield (
            dataclasses.replace(job, lacks=f"it needs `hf download {name}`")
            if needs_download(name)
            else job
        )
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
