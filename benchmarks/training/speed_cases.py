"""The work that `speed.py` times: for each case its inputs, our side and the twin's."""

import abc
import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from torch.nn import functional

from benchmarks.training import twin
from benchmarks.training.twin.network import Backend, embed, pixels
from benchmarks.training.twin.network import ResNet as TwinResNet
from benchmarks.training.whole_run import stream_of
from ocl_jax import methods
from ocl_jax._keys import Purpose, key_for
from ocl_jax.configuration.blueprint import build_blueprint
from ocl_jax.data import Batch, Column, ImageSet, Task, TaskData, load_dataset
from ocl_jax.evaluation.clean import evaluate
from ocl_jax.evaluation.robustness import attack_head
from ocl_jax.kmeans import cosine_kmeans
from ocl_jax.methods.inference import map_batches
from ocl_jax.methods.offline.base import OfflineMethod
from ocl_jax.methods.optimizers import muon
from ocl_jax.methods.qud.query import search
from ocl_jax.models import ResNet
from ocl_jax.models.fast import FastNet
from ocl_jax.training import loop, run

Round = Callable[[], object]
"""Does one round's work. It returns only when the results have reached the host."""


def forward_flops(width: int) -> float:
    """One 32x32 image through ResNet-18 by direct convolution."""
    first, later = 4 * 9, 9 / 2 + 3 * 9 + 1 / 2  # Taps in a stage, relative to its width squared.
    return 2 * 32 * 32 * (27 * width + (first + 3 * later) * width**2)


def images(count: int, classes: range | None = None) -> ImageSet:
    """Random images with coarse structure."""
    rng = np.random.default_rng(count)
    coarse = rng.integers(0, 192, (count, 4, 4, 3), np.uint8).repeat(8, 1).repeat(8, 2)
    noisy = coarse + rng.integers(0, 64, coarse.shape, np.uint8)
    return ImageSet.of(noisy, rng.choice(classes, count) if classes else None)


@dataclasses.dataclass(frozen=True)
class Case(abc.ABC):
    """Some work. Sizes are larger on a GPU, so that a round is long enough to time."""

    gpu: bool
    bfloat16: bool
    data_path: str

    rounds = 9
    units = 1
    """A round's time is divided by this."""

    @property
    @abc.abstractmethod
    def flops(self) -> float:
        """Of one unit, counting a backward pass as two forward ones, or as one in an attack."""

    @abc.abstractmethod
    def ours(self) -> Round:
        """Prepares our side."""

    @abc.abstractmethod
    def theirs(self, backend: Backend) -> Round:
        """Prepares the twin."""

    def _online(self, cls: type[methods.ReplayMethod]) -> Any:
        return cls(num_classes=80, num_tasks=16, backbone=ResNet(bfloat16=self.bfloat16))


def _untrained(method: methods.Method) -> methods.State:
    return jax.jit(method.init, static_argnums=1)(key_for(0, Purpose.INIT), (32, 32, 3))


def _training(method: methods.Method, data: TaskData) -> Round:
    """Everything that a run does for these steps, host work included."""
    states = [_untrained(method)]

    def steps() -> None:
        for chunk in loop.train(method, states.pop(), data, 0):
            states[:] = [chunk.state]

    return steps


class _ERStep(Case):
    """10 incoming and 10 replayed images."""

    cls, twin_cls, rows, cpu_steps = methods.ER, twin.online.ER, 20, 16
    units = property(lambda self: 128 if self.gpu else self.cpu_steps)
    flops = property(lambda self: 3 * self.rows * forward_flops(20))

    def _data(self) -> TaskData:
        labeled, pool = images(10 * self.units, range(5)), images(15 * self.units)
        return TaskData(Task.at(0, np.arange(80) // 5), labeled, pool, pool, 1.5)

    def ours(self) -> Round:
        return _training(self._online(self.cls), self._data())

    def theirs(self, backend: Backend) -> Round:
        model, data = self.twin_cls(self._online(self.cls), backend), self._data()

        def steps() -> object:
            for a, b in zip(data.labeled.batches(10), data.pool.batches(15), strict=True):
                unlabeled = [b.images] if self.cls.uses_unlabeled else []
                model.step(*map(backend.tensor, (a.images, a.labels, *unlabeled)))
            return model.head.weight.sum().item()

        return steps


class _OpenACLStep(_ERStep):
    """Two views of 10 labeled and 15 unlabeled images, and 10 replayed ones."""

    cls, twin_cls, rows, cpu_steps = methods.OpenACL, twin.online.OpenACL, 60, 6


class _OpenACLPlusStep(_ERStep):
    """10 incoming and 10 replayed images, and 200 views of half the side."""

    cls, twin_cls, rows, cpu_steps = methods.OpenACLPlus, twin.plus.OpenACLPlus, 70, 4


class _FastStep(Case):
    """125 images through the fast backbone, with Muon."""

    units = property(lambda self: 128 if self.gpu else 16)
    flops = 3 * 125 * 18 * 64 * (256 * 24 + 64 * 64 + 64 * 128 + 16 * 256)

    def _parts(self) -> tuple[OfflineMethod, TaskData]:
        labeled, backbone = images(125 * self.units, range(10)), FastNet(bfloat16=self.bfloat16)
        fields = {"batch_size": 125, "epochs": 1, "learning_rate": 0.04, "pick_model": False}
        method = OfflineMethod(
            num_classes=10, num_tasks=1, backbone=backbone, optimizer=muon, **fields
        )
        return method, TaskData(Task.at(0, np.zeros(10, int)), labeled, labeled, labeled, 0)

    def ours(self) -> Round:
        return _training(*self._parts())

    def theirs(self, backend: Backend) -> Round:
        method, data = self._parts()
        model = twin.plus.Fast(method, backend)

        def steps() -> object:
            for batch in data.labeled.batches(125):
                model.step(*map(backend.tensor, (batch.images, batch.labels)))
            return model.head.weight.sum().item()

        return steps


class _CILQUDStep(Case):
    """At width 64, with batches of 64, 64 and 128; an eighth of those on the CPU."""

    cls, twin_cls, passes = methods.CILQUD, twin.offline.CILQUD, 3 * 4 + 2
    cpu_steps, gpu_steps = 2, 32
    units = property(lambda self: self.gpu_steps if self.gpu else self.cpu_steps)
    size = property(lambda self: 64 if self.gpu else 8)
    flops = property(lambda self: self.passes * self.size * forward_flops(64))

    def _parts(self) -> tuple[Any, TaskData, dict[str, Column]]:
        labeled = images(4 * self.size * self.units, range(4))
        rows = np.split(
            np.arange(len(labeled)).reshape(self.units, -1), [self.size, 2 * self.size], 1
        )
        names = "balanced", "random", "distilled"
        plan = {name: Column(labeled, part) for name, part in zip(names, rows, strict=True)}

        class Planned(self.cls):
            """Takes those batches, so that no first task and no query are needed."""

            def plan(self, state: methods.State, data: TaskData) -> Any:
                return lambda rng: plan

        backbone = ResNet(64, bfloat16=self.bfloat16)
        method = Planned(num_classes=10, num_tasks=5, backbone=backbone, epochs=1)
        return method, TaskData(Task.at(1, np.arange(10) // 2), labeled, labeled, labeled, 0), plan

    def ours(self) -> Round:
        return _training(*self._parts()[:2])

    def theirs(self, backend: Backend) -> Round:
        method, data, _ = self._parts()
        model = self.twin_cls(method, backend)

        def steps() -> object:
            for batch in data.labeled.batches(4 * self.size):
                model.step(*map(backend.tensor, (batch.images, batch.labels[: 2 * self.size])))
            return model.heads[0].weight.sum().item()

        return steps


class _RCILQUDStep(_CILQUDStep):
    """The same batches, with PGD-10, RKD and RTC."""

    cls, twin_cls, rounds = methods.RCILQUD, twin.offline.RCILQUD, 3
    cpu_steps, gpu_steps = 1, 8
    passes = 3 * 8 + 2 * 2 + 10 * 2 * 6


class _Evaluation(Case):
    """1,000 images through the reduced ResNet-18."""

    flops = 1000 * forward_flops(20)

    def ours(self) -> Round:
        method, task = self._online(methods.ER), Task.at(0, np.arange(80) // 5)
        return functools.partial(evaluate, method, _untrained(method), images(1000), task, task)

    def theirs(self, backend: Backend) -> Round:
        model, test = twin.online.ER(self._online(methods.ER), backend), images(1000).sources[0]
        features = twin.run.embedder(model.network, backend)
        return lambda: model.head(features(test))[:, :5].argmax(1).cpu()


class _PGD(Case):
    """20 steps through the reduced ResNet-18: on 4 batches of 25 images, or on a GPU of 500."""

    rounds = 3
    batch = property(lambda self: 500 if self.gpu else 25)
    size = property(lambda self: 4 * self.batch)
    flops = property(lambda self: 20 * 2 * self.size * forward_flops(20))

    def ours(self) -> Round:
        method, batches = self._online(methods.ER), self._batches()
        task, key = Task.at(0, np.arange(80) // 5), key_for(0, Purpose.ATTACK)
        arguments = method, "primary", "pgd", 20, _untrained(method), task, 8 / 255, 2 / 255
        attack = functools.partial(attack_head, *arguments, key)
        return lambda: jax.device_get(list(map_batches(lambda i: attack(batches[i]), range(4))))

    def theirs(self, backend: Backend) -> Round:
        model, function = twin.online.ER(self._online(methods.ER), backend), backend.fast(embed)
        batches = self._batches()

        def attack(batch: Batch) -> object:
            folded, labels = model.network.folded(), backend.tensor(batch.labels)
            return twin.offline.pgd(
                lambda x: functional.cross_entropy(model.head(function(folded, x))[:, :5], labels),
                *(pixels(backend.tensor(batch.images)), 8 / 255, 20),
            ).cpu()

        return lambda: [attack(batch) for batch in batches]

    def _batches(self) -> list[Batch]:
        return list(images(self.size, range(5)).batches(self.batch))


class _Query(Case):
    """40 anchors take 5 each of 2,000 images; on a GPU, 1,000 anchors of 50,000."""

    rounds = 3
    size = property(lambda self: 50_000 if self.gpu else 2000)
    flops = property(lambda self: self.size * forward_flops(20))

    def _anchors(self) -> np.ndarray:
        return np.random.default_rng(0).random((self.size // 50, 160), np.float32)

    def ours(self) -> Round:
        method, pool, anchors = self._online(methods.ER), images(self.size), self._anchors()
        function = functools.partial(method.embed, _untrained(method))
        positions, quotas = np.arange(self.size), np.full(len(anchors), 5)
        arguments = function, method.backbone, pool, positions, anchors, quotas
        return lambda: np.asarray(search(*arguments).rows)

    def theirs(self, backend: Backend) -> Round:
        features, pool = twin.run.embedder(TwinResNet(20), backend), images(self.size)
        return lambda: twin.run.query(
            backend.tensor(self._anchors()), features(pool.sources[0]), 5
        ).cpu()


class _KMeans(Case):
    """20 rounds on 1,000 features with 100 centroids, as in OpenACL's adaptation."""

    units, flops = 30, 21 * 2 * 1000 * 100 * 160
    points = np.random.default_rng(0).random((1000, 160), np.float32)

    def ours(self) -> Round:
        x, start = jax.device_put((self.points, self.points[:100]))
        return lambda: [np.asarray(cosine_kmeans(x, start)[1]) for _ in range(self.units)]

    def theirs(self, backend: Backend) -> Round:
        x = backend.tensor(self.points)
        function = dataclasses.replace(backend, bfloat16=False).fast(twin.run.kmeans)
        return lambda: [function(x, x[:100], 20)[1].cpu() for _ in range(self.units)]


class _Run(Case):
    """OpenACL on CIFAR-100 in Task-IL, with its evaluations: 16 tasks, or 2 on the CPU."""

    rounds = 1
    tasks = property(lambda self: 16 if self.gpu else 2)

    @property
    def flops(self) -> float:
        tests = 500 * (4 * self.tasks + self.tasks * (self.tasks + 1) // 2) + 2000
        steps = len(load_dataset("cifar100", self.data_path).train.labels) // 400
        adapted = (self.tasks - 1) * (10 * steps + 1000)
        return forward_flops(20) * (self.tasks * steps * 3 * 60 + adapted + tests)

    def _config(self) -> dict[str, Any]:
        data = {"name": "cifar100", "path": self.data_path, "first_tasks": self.tasks}
        return {"data": data, "model": {"bfloat16": self.bfloat16}}

    def ours(self) -> Round:
        def whole() -> object:
            with tempfile.TemporaryDirectory() as folder:
                return run(self._config(), folder, progress=False)["metrics"]["acc"]

        return whole

    def theirs(self, backend: Backend) -> Round:
        def whole() -> object:
            with tempfile.TemporaryDirectory() as folder:
                stream = stream_of(build_blueprint(self._config()))
                return twin.run.run(stream, backend, Path(folder))

        return whole


CASES: dict[str, type[Case]] = {
    "openacl_step": _OpenACLStep,
    "openacl_plus_step": _OpenACLPlusStep,
    "er_step": _ERStep,
    "fast_step": _FastStep,
    "cil_qud_step": _CILQUDStep,
    "rcil_qud_step": _RCILQUDStep,
    "evaluation": _Evaluation,
    "pgd": _PGD,
    "query": _Query,
    "kmeans": _KMeans,
    "run": _Run,
}
