"""The programs that a run or a model folder sends to an accelerator, as functions and shapes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks.accelerators import cases
from ocl_jax import attacks, neighbors
from ocl_jax.attacks.search import random_search
from ocl_jax.configuration.blueprint import Blueprint
from ocl_jax.data import Batch, Task, TaskData
from ocl_jax.evaluation.gradient_attacks import attack_head
from ocl_jax.learner.updating import finetune
from ocl_jax.methods import CILQUD, Method, OpenACL, ReplayMethod, State, inference, readouts
from ocl_jax.methods.cached_backbone import Cached, FeatureTable
from ocl_jax.methods.online.refresh import Refresh
from ocl_jax.methods.openacl import proxies
from ocl_jax.methods.qud import query
from ocl_jax.methods.qud.cem_readout import attack_cem
from ocl_jax.methods.replay import stored_statistics
from ocl_jax.models import load_pretrained
from ocl_jax.models.pretrained import Pretrained
from ocl_jax.models.pretrained.embedding import PixelEmbedder, embed
from ocl_jax.training import chunks, loop, stand_ins

CASES = (
    *cases.METHOD_CASES,
    *cases.CLOSED_FORM_CASES,
    *cases.VARIANT_CASES,
    "cached_features",
    *(f"{use}-{backbone}" for use in ("frozen", "model_folder") for backbone in cases.BACKBONES),
)

_KEY = jax.eval_shape(jax.random.key, 0)
_NUMBER = np.float32(0.1)


@dataclasses.dataclass(frozen=True)
class Program:
    """A function, and arrays or shapes for its arguments. The `donated` ones it may overwrite."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    donated: tuple[int, ...] = ()


def of_case(case: str, bfloat16: bool) -> Iterator[Program]:
    """A case's programs. A pretrained backbone is checked in float32 only.

    Ask for each under the mesh that it is meant for, which decides the size of a batch.
    """
    use, _, backbone = case.partition("-")
    if case == "cached_features":
        yield from () if bfloat16 else [_step_on_features()]
    elif backbone not in cases.BACKBONES:
        spec = (cases.METHOD_CASES | cases.CLOSED_FORM_CASES | cases.VARIANT_CASES)[case]
        blueprint = cases.experiment(spec, {"model.bfloat16": bfloat16})
        yield from _of_run(blueprint, attacked=case in cases.HEADLINE)
    elif use == "frozen" and not bfloat16:
        fields = {"model.pretrained": cases.BACKBONES[backbone], "model.frozen": True}
        blueprint = cases.experiment(cases.METHOD_CASES["openacl"], fields)
        yield _features(blueprint.method.backbone, 32)
        yield from _of_run(blueprint, attacked=True)
    elif not bfloat16:
        yield from _of_model_folder(cases.BACKBONES[backbone])


def _of_run(blueprint: Blueprint, attacked: bool) -> Iterator[Program]:
    method = blueprint.method
    stages = blueprint.stages
    data, shape = stages[-1], stages[-1].labeled.image_shape
    init = functools.partial(method.init, image_shape=shape)
    state = jax.eval_shape(init, _KEY)
    yield from _steps(method, state, [data, stages[0]])
    yield Program("init", init, (_KEY,))
    with _on_a_gpu():
        size = inference.batch_size(data.labeled, method.backbone)
    batch = Batch(_array(size, *shape, of="u1"), _array(size, of="i4"), _array(size, of="?"))
    evaluate = functools.partial(readouts.all_scores, method)
    yield Program("evaluation", evaluate, (state, _array(size, *shape), data.task))
    width = jax.eval_shape(method.embed, state, _array(1, *shape)).shape[1]
    yield from _between_tasks(method, state, data, width)
    if attacked:
        yield from _attacks(method, (state, data.task, _NUMBER), batch)


def _steps(method: Method, state: State, stages: Sequence[TaskData]) -> Iterator[Program]:
    """Each distinct step. `step` is that of the last phase of the first of `stages`."""
    seen, blank = [], inference.blank_state(method, stages[0].labeled.image_shape)
    for data in stages:
        for phase in reversed(method.phases(blank, data)):
            inputs = loop.blank_inputs(phase.plan(np.random.default_rng(0)))
            if (kind := (phase.step, jax.tree.map(np.shape, inputs))) in seen:
                continue
            seen.append(kind)
            name = "step" if len(seen) == 1 else f"step {len(seen)}"
            yield (step := _step(name, phase.step, state, inputs, data.task))
    if seen and state.average is not None:
        start = functools.partial(chunks.start, phase.step)
        yield Program("chunk start", start, (_KEY, state, inputs, data.task), donated=(1,))
        yield Program("chunk end", chunks.finish, step.arguments[1:2], donated=(0,))


def _step(name: str, step: chunks.Step, state: State, inputs: chunks.Inputs, task: Task) -> Program:
    progress = chunks.start.eval_shape(step, _KEY, state, inputs, task)
    advance = functools.partial(chunks.advance, step)
    return Program(name, advance, (_KEY, progress, inputs, task), donated=(1,))


def _step_on_features() -> Program:
    """ER's step as a run takes it on a frozen backbone, with features in place of the images."""
    blueprint = cases.experiment("configs/online.py:er,frozen,cifar100,resnet18")
    data, backbone = blueprint.stages[-1], blueprint.method.backbone
    table = FeatureTable(backbone)
    cached = Cached(backbone.weights, True, backbone.image_size, table=table)
    method = dataclasses.replace(blueprint.method, backbone=cached)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # This one runs.
        state = jax.jit(method.init, static_argnums=1)(jax.random.key(0), data.labeled.image_shape)
        phase, width = method.phases(state, data)[-1], table.embedder.width
        plan = phase.plan(np.random.default_rng(0))
        with mock.patch.object(table, "features", lambda x: np.zeros((len(x), width), "f4")):
            epoch = stand_ins.prepared(method, phase.step, state, plan)
        inputs = loop.blank_inputs(epoch.plan)
    if epoch.plan is plan:
        raise RuntimeError("ER no longer trains on cached features")
    return _step("step", phase.step, *jax.device_get((epoch.state, inputs)), data.task)


def _features(backbone: Pretrained, side: int) -> Program:
    with _on_a_gpu():
        images = _array(PixelEmbedder(backbone).batch_size, side, side, 3, of="u1")
    return Program(
        "features", functools.partial(embed, backbone), (backbone.pretrained_variables(), images)
    )


def _between_tasks(method: Method, state: State, data: TaskData, width: int) -> Iterator[Program]:
    if isinstance(method, OpenACL):
        pool, count = state.params["head"], len(data.labeled)
        rows, square = _array(len(pool), of="?"), _array(len(pool), len(pool))
        labeled = _array(count, width), _array(count, of="i4")
        yield Program("votes", proxies.count_votes, (*labeled, pool, rows))
        elect = functools.partial(proxies.elect, random_collisions=method.random_collisions)
        yield Program("election", elect, (_KEY, square, square, rows, rows))
        yield Program("moves", proxies.move_to_class_rows, (pool, _array(len(pool), of="i4"), rows))
        renew = functools.partial(proxies.reinitialize, rounds=method.kmeans_rounds)
        sample = _array(method.kmeans_images, width)
        yield Program("k-means", renew, (_KEY, pool, sample, rows, rows))
    if isinstance(method, ReplayMethod) and method.averaging:
        measure = functools.partial(stored_statistics, method)
        yield Program("norm statistics", measure, (_KEY, state))
    if isinstance(method, Refresh):
        yield Program("Fisher information", method.fisher, (state, data.task))
    if isinstance(method, query.QueryMethod):
        count, k = state.extras["queried"].shape
        with _on_a_gpu():
            size = query.block_size(data.pool, method.backbone, count * k)
        found = neighbors.Found(_array(count, k, of="i4"), _array(count, k, width))
        block = _array(size, width), _array(size, of="i4")
        yield Program("query", neighbors.offer, (found, _array(count, width), *block))


def _attacks(method: Method, shared: tuple[Any, ...], batch: Batch) -> Iterator[Program]:
    for name in ("pgd", "apgd_ce", "apgd_dlr"):
        attack = functools.partial(attack_head, method, method.main_readout, name, 20)
        yield Program(name, attack, (*shared, _NUMBER, _KEY, batch))
    if isinstance(method, CILQUD):
        for name, optimizer in (("apgd on CEM", attacks.apgd), ("search on CEM", random_search)):

            def on_cem(*arguments: Any, optimizer: Any = optimizer) -> jax.Array:
                before, after = arguments[: len(shared)], arguments[len(shared) :]
                return attack_cem(method, 20, *before, optimizer, *after)

            yield Program(name, on_cem, (*shared, np.int32(0), _NUMBER, _KEY, batch))


def _of_model_folder(name: str) -> Iterator[Program]:
    """Fine-tuning and embedding. The classifier runs in NumPy."""
    backbone = load_pretrained(name).with_patches()
    shape = (backbone.image_size, backbone.image_size, 3)
    method, data = finetune.as_task(backbone, np.zeros((32, *shape), "u1"), np.arange(32), 1)
    yield from _steps(method, jax.eval_shape(lambda key: method.init(key, shape), _KEY), [data])
    yield _features(backbone, backbone.image_size)


def _array(*shape: int, of: str = "f4") -> Any:
    return jax.ShapeDtypeStruct(shape, np.dtype(of))


def _on_a_gpu() -> Any:
    """For the host's choice of a batch size. No program depends on it."""
    return mock.patch("jax.default_backend", lambda: "gpu")
