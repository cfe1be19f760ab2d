"""Scores by which anchors are chosen, other than at random (CIL-QUD, 5.4)."""

import functools

import jax
import numpy as np
import scipy

from ocl_jax.data.tasks import TaskData
from ocl_jax.methods.inference import logits_of
from ocl_jax.methods.offline.base import OfflineMethod
from ocl_jax.methods.offline.exemplars import generator


def entropy(logits: np.ndarray) -> np.ndarray:
    """The entropy of each row's softmax."""
    return scipy.special.entr(scipy.special.softmax(logits, axis=1)).sum(1)


def forgetting_events(correct: np.ndarray) -> np.ndarray:
    """How often each column of `[epochs, N]` turns from right to wrong; most if never right."""
    events = (correct[:-1] & ~correct[1:]).sum(0)
    return np.where(correct.any(0), events, len(correct))


def proxy_history(key: jax.Array, proxy: OfflineMethod, data: TaskData) -> np.ndarray:
    """Trains SVP's small network on a task. Returns `[epochs, N]`: which images it had right."""
    init_key, plan_key, step_key = jax.random.split(key, 3)
    state = _init(proxy, init_key, data.labeled.image_shape)
    task, classes = data.task.replace(seen=data.task.current), np.flatnonzero(data.task.current)
    plan, rng, history = proxy.plan(state, data), generator(plan_key), []
    for epoch in range(proxy.epochs):
        column = plan(rng)["labeled"]
        places = np.linspace(epoch, epoch + 1, len(column.indices), endpoint=False)
        for rows, rate in zip(column.indices, proxy.rates(places / proxy.epochs), strict=True):
            batches = {"labeled": column.images.take(rows)}
            key = jax.random.fold_in(step_key, state.step)
            state, _ = _step(proxy, key, state, batches, task, np.float32(rate))
        predicted = classes[logits_of(proxy, state, data.labeled)[:, classes].argmax(1)]
        history.append(predicted == data.labeled.labels)
    return np.array(history)


_init = functools.partial(jax.jit, static_argnums=(0, 2))(OfflineMethod.init)
_step = functools.partial(jax.jit, static_argnums=0)(OfflineMethod.step)
