"""What the loop relies on, for every method in both settings."""

import dataclasses

import jax
import numpy as np
import pytest

from ocl_jax import testing
from ocl_jax.methods import METHODS
from ocl_jax.methods.offline.base import OfflineMethod
from ocl_jax.training import chunks, learn_task, loop
from tests.methods.cases import CASES, on_its_worker
from tests.support import (
    accuracies,
    batches_of,
    digits,
    history,
    initial,
    key,
    same,
    small,
    stages,
    trial,
)


@pytest.fixture(params=[on_its_worker(name) for name in CASES])
def method(request):
    return CASES[request.param]


@pytest.mark.parametrize("clause", testing.CLAUSES, ids=lambda clause: clause.__name__)
def test_the_contract(method, clause):
    clause(trial(method))


def test_no_method_has_more_than_two_sets_of_batches(method):
    state, rng = history(method)[0], np.random.default_rng(0)
    sets = {tuple(p.plan(rng)) for data in stages(method) for p in method.phases(state, data)}
    assert sum(trial(method).cold_compilations) == len(sets) <= 2


class Widening(METHODS["single"]):
    def phases(self, state, data):
        wider = dataclasses.replace(CASES["single"], batch_size=10 + int(data.task.index))
        return [dataclasses.replace(*wider.phases(state, data), step=CASES["single"].step)]


def test_a_second_compilation_is_caught_though_the_process_holds_both_programs():
    method, tasks = small(Widening), digits().tasks[:2]
    testing.Trial(method, tasks)
    again = testing.Trial(method, tasks)
    assert (again.compilations, again.cold_compilations) == ([0, 0], [1, 1])
    with pytest.raises(AssertionError, match=r"compiled \[1, 1\] times"):
        testing.compiles_once_for_each_set_of_batches(again)


def test_an_equal_method_compiles_no_step_again():
    method, compiled = CASES["er"], chunks.compiled_steps
    history(method)
    before = compiled()
    loop.learn_task(dataclasses.replace(method), initial(method), stages(method)[0])
    assert compiled() == before


def test_it_learns_the_digits(method):
    final = accuracies(method, history(method)[-1])
    assert final[-1] > (65 if isinstance(method, OfflineMethod | METHODS["vr_mcl"]) else 80)
    if not method.class_il:
        assert np.mean(final) > 70


def test_class_il_single_forgets_where_replay_and_joint_training_do_not():
    first_task = {
        name: accuracies(method, history(method)[-1])[0]
        for name, method in CASES.items()
        if name.endswith("-class_il")
    }
    assert first_task.pop("single-class_il") < 25
    assert min(first_task.values()) > 50, first_task
    assert min(first_task[f"{name}-class_il"] for name in ("er", "openacl", "joint")) > 70


@pytest.mark.parametrize("name", ["er", "openacl", "openacl-literal-growing", "er-class_il"])
def test_the_memorys_content_changes_the_next_update(name):
    method, data = CASES[name], digits().tasks[-1]
    state = history(method)[-2]
    items = {**state.memory.items, "images": 255 - state.memory.items["images"]}
    other = state.replace(memory=state.memory.replace(items=items))
    assert not same(learn_task(method, other, data).params, history(method)[-1].params)


@pytest.mark.parametrize("name", ["er", "er-class_il", "openacl-class_il"])
def test_each_image_is_offered_to_the_memory_once_an_epoch(name):
    method = CASES[name]
    memory = history(method)[-1].memory
    sizes = [method.epochs * len(data.labeled) for data in digits().tasks]
    assert memory.offered.tolist() == ([sum(sizes)] if method.class_il else sizes)
    tasks = np.asarray(memory.items["labels"]) // 2
    assert set(tasks) == {0, 1, 2, 3}
    assert np.array_equal(tasks, np.arange(80) // 20) != method.class_il


@pytest.mark.parametrize("name", ["single", "single-class_il"])
def test_only_task_il_leaves_other_tasks_outputs_alone(name):
    method = CASES[name]
    before, after = (state.params["head"]["kernel"] for state in history(method)[1:3])
    moved = np.flatnonzero((before != after).any(0)).tolist()
    assert moved == (list(range(8)) if method.class_il else [2, 3])


def test_several_updates_a_batch_are_that_many_descents():
    once = dataclasses.replace(CASES["single-class_il"], updates_per_batch=1)
    data, state = digits().tasks[0], initial(once)
    arguments = batches_of(data), data.task, 0.05
    twice, _ = jax.jit(CASES["single-class_il"].step)(key(), state, *arguments)
    for _ in range(2):
        state, _ = jax.jit(once.step)(key(), state, *arguments)
    np.testing.assert_allclose(twice.params["head"]["bias"], state.params["head"]["bias"], 1e-5)
    assert twice.step == 1
