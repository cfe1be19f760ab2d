"""Accuracy under attack. An image counts only if it is right both clean and after the attack."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tqdm

from ocl_jax import attacks
from ocl_jax._arrays import MASKED
from ocl_jax.attacks.search import random_search
from ocl_jax.data.scenarios.benchmark import Benchmark
from ocl_jax.data.tasks import Batch, ImageSet, Task
from ocl_jax.evaluation.clean import candidates
from ocl_jax.evaluation.threat import AttackOptions
from ocl_jax.methods import Method, State, inference
from ocl_jax.methods.qud.cem_attack import attack_cem
from ocl_jax.methods.readouts import all_readouts
from ocl_jax.metrics import Accuracies

Figures = dict[str, dict[str, Accuracies]]
"""For each readout and each figure, a percentage for each task."""

# The widths of the vote's sigmoid that are tried, relative to the spread of the nearest distances.
_SOFTNESS = (0.5, 0.1)
# The backward pass needs more of the cache, and the last attacks have few images left.
_CPU_BATCH = 25


def attacked_readouts(method: Method, names: Sequence[str]) -> list[str]:
    """Of a method's readouts, those to attack by default: the main one first, the heads and CEM."""
    usual = (method.main_readout, "primary", "auxiliary", "cem")
    return [name for name in dict.fromkeys(usual) if name in names]


def robust_accuracy(
    key: jax.Array,
    method: Method,
    state: State,
    benchmark: Benchmark,
    learned: int,
    readouts: Sequence[str],
    options: AttackOptions,
    progress: bool = False,
) -> Figures:
    """Attacks the test images of the first `learned` tasks.

    Returns:
        For each readout: `clean`, each attack, and `worst`, the worst case for each image over
        those attacks. CEM has no gradient, so its figure for an attack is that attack on the
        primary head. It also has `transfer`, `block`, `vote` and `search`, the accuracy left after
        each stage of the adaptive attack, which its `worst` includes, and the shares
        `lost_to_vote` and `lost_to_block`.
    """
    sets = samples(benchmark, options)[:learned]
    tasks = [data.task for data in benchmark.tasks[:learned]]
    groups = (
        [(sets, tasks[-1])] if method.class_il else zip([[s] for s in sets], tasks, strict=True)
    )
    figures: Figures = {name: {} for name in readouts}
    for number, (parts, task) in enumerate(groups):
        images, group_key = ImageSet.join(parts), jax.random.fold_in(key, number)
        outcomes = _Trial(group_key, method, state, images, task, readouts, options, progress).run()
        ends = np.cumsum([len(part) for part in parts])[:-1]
        for name, by_figure in outcomes.items():
            for figure, flags in by_figure.items():
                shares = [100 * float(x.mean()) if x.size else None for x in np.split(flags, ends)]
                figures[name].setdefault(figure, []).extend(shares)
    return figures


def samples(benchmark: Benchmark, options: AttackOptions) -> list[ImageSet]:
    """Each task's share of the test images to attack: the same ones, whatever the seed."""
    count = -(-options.images // len(benchmark.tasks)) or None
    return [
        images.select(np.sort(np.random.default_rng(0).permutation(len(images))[:count]))
        for images in benchmark.evaluation
    ]


@dataclasses.dataclass
class _Trial:
    """The attacks on one set of images, and which images each readout still has right."""

    key: jax.Array
    method: Method
    state: State
    images: ImageSet
    task: Task
    readouts: Sequence[str]
    options: AttackOptions
    progress: bool

    def __post_init__(self) -> None:
        self._standing = {name: np.ones(len(self.images), bool) for name in self.readouts}
        self._wrong_vote = np.zeros(len(self.images), bool)
        self._calls = itertools.count()

    def run(self) -> dict[str, dict[str, np.ndarray]]:
        """For each readout and figure, a flag for each image."""
        readouts, everything = self.readouts, np.ones(len(self.images), bool)
        clean = self._try("clean", everything, lambda key, batch: batch.pixels)
        outcomes = {name: {"clean": clean[name]} for name in readouts}
        sources = {name: "primary" if name == "cem" else name for name in readouts}
        for source, attack in itertools.product(
            dict.fromkeys(sources.values()), self.options.names
        ):
            right = {name: clean[name].copy() for name in readouts if sources[name] == source}
            for _ in range(self.options.restarts):
                chosen = np.any(list(right.values()), axis=0)
                after = self._try(f"{attack} on {source}", chosen, self._on_head(source, attack))
                right = {name: flags & after[name] for name, flags in right.items()}
            for name, flags in right.items():
                outcomes[name][attack] = flags
        for figures in outcomes.values():
            figures["worst"] = np.all(list(figures.values()), axis=0)
        if "cem" in readouts and self.options.names:
            outcomes["cem"] |= self._adapt_to_cem(clean["cem"])
        return outcomes

    def _on_head(self, readout: str, attack: str) -> Callable[[jax.Array, Batch], jax.Array]:
        options = self.options
        steps = options.steps if attack == "pgd" else options.apgd_steps
        settings = self.state, self.task, options.epsilon, options.pgd_step_size
        return functools.partial(attack_head, self.method, readout, attack, steps, *settings)

    def _adapt_to_cem(self, clean: np.ndarray) -> dict[str, np.ndarray]:
        """Attacks the images that are left: within their task, then the vote, then blindly."""
        rivals = range(int(self.task.index))
        stages: dict[str, list[tuple[Any, int, float]]] = {
            "block": [(attacks.apgd, -1, 1.0)],
            "vote": [(attacks.apgd, rank, soft) for soft in _SOFTNESS for rank in rivals],
            "search": [(random_search, 0, _SOFTNESS[0])] if rivals else [],
        }
        left = {"transfer": self._standing["cem"].copy()}
        settings = self.method, self.options.apgd_steps, self.state, self.task, self.options.epsilon
        for stage, runs in stages.items():
            for run in runs * self.options.restarts:
                attack = functools.partial(attack_cem, *settings, *run)
                self._try(f"{stage} attack on cem", self._standing["cem"].copy(), attack)
            left[stage] = self._standing["cem"].copy()
        lost = clean & ~self._standing["cem"]
        return left | {
            "worst": self._standing["cem"],
            "lost_to_vote": lost & self._wrong_vote,
            "lost_to_block": lost & ~self._wrong_vote,
        }

    def _try(
        self, label: str, chosen: np.ndarray, perturb: Callable[[jax.Array, Batch], jax.Array]
    ) -> dict[str, np.ndarray]:
        """Perturbs the chosen images. Returns, for each readout, those it did not get wrong."""
        rows, size = np.flatnonzero(chosen), inference.batch_size(self.images, self.method.backbone)
        size = min(size, _CPU_BATCH) if jax.default_backend() == "cpu" else size
        classes = np.flatnonzero(candidates(self.method, self.task))
        class_tasks = np.asarray(self.task.class_tasks)
        right = {name: np.ones(len(chosen), bool) for name in self._standing}
        calls = {start: next(self._calls) for start in range(0, len(rows), size)}

        def attack(start: int) -> tuple[np.ndarray, dict[str, jax.Array]]:
            here = rows[start : start + size]
            batch = self.images.take(np.pad(here, (0, size - len(here)), constant_values=-1))
            pixels = perturb(jax.random.fold_in(self.key, calls[start]), batch)
            return here, all_readouts(self.method, self.state, pixels, self.task)

        hidden = None if self.progress else True  # None hides the bar except in a terminal.
        outcomes = inference.map_batches(attack, calls)
        for here, scores in tqdm.tqdm(outcomes, label, len(calls), leave=False, disable=hidden):
            labels = self.images.select(here).labels
            for name, standing in self._standing.items():
                predicted = classes[np.asarray(scores[name])[: len(here), classes].argmax(1)]
                right[name][here] = predicted == labels
                if name == "cem":
                    elsewhere = class_tasks[predicted] != class_tasks[labels]
                    self._wrong_vote[here] |= standing[here] & elsewhere
                standing[here] &= right[name][here]
        return right


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def attack_head(
    method: Method,
    readout: str,
    attack: str,
    steps: int,
    state: State,
    task: Task,
    epsilon: jax.Array,
    step_size: jax.Array,
    key: jax.Array,
    batch: Batch,
) -> jax.Array:
    """Runs `pgd`, `apgd_ce` or `apgd_dlr` on one readout's scores."""
    classes, labels = candidates(method, task), batch.labels

    def objective(pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
        scores = all_readouts(method, state, pixels, task)[readout][:, : method.num_classes]
        scores = jnp.where(classes, scores, MASKED)
        values = attacks.dlr(scores, labels) if attack == "apgd_dlr" else _log_odds(scores, labels)
        return values, (scores.argmax(1) != labels) | ~batch.mask

    if attack == "pgd":
        settings: dict[str, Any] = {"epsilon": epsilon, "steps": steps, "step_size": step_size}
        return attacks.pgd(key, lambda pixels: objective(pixels)[0], batch.pixels, **settings)
    return attacks.apgd(key, objective, batch.pixels, epsilon=epsilon, steps=steps)


def _log_odds(scores: jax.Array, labels: jax.Array) -> jax.Array:
    """The log-odds of an error, of which the cross-entropy is the softplus.

    The two have the same order and the same gradient signs, so an attack is the same on either.
    But the cross-entropy of a confident model rounds to 0, and would make it look robust.
    """
    right = labels[:, None] == jnp.arange(scores.shape[1])
    return jax.nn.logsumexp(jnp.where(right, MASKED, scores), 1) - (scores * right).sum(1)
