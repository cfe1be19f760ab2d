"""Accuracy under attack. An image counts only if it is right both clean and after the attack."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
import numpy as np
import tqdm

from ocl_jax.data.scenarios.scenario import Scenario, evaluated
from ocl_jax.data.tasks import ImageSet, Task
from ocl_jax.errors import UserError
from ocl_jax.evaluation.clean import candidates
from ocl_jax.evaluation.gradient_attacks import attack_head, has_gradient
from ocl_jax.evaluation.threat import AttackOptions
from ocl_jax.methods import Method, State, inference
from ocl_jax.methods.readout import AdaptiveAttack, Perturb
from ocl_jax.methods.readouts import all_scores, readouts_of
from ocl_jax.metrics import Accuracies

Figures = dict[str, dict[str, Accuracies]]
"""For each readout and each figure, a percentage for each task."""

# The backward pass needs more of the cache, and the last attacks have few images left.
_CPU_BATCH = 25


def attacked_readouts(method: Method, main: str) -> list[str]:
    """The readouts to attack by default, the main one first."""
    usual = (name for name, readout in readouts_of(method).items() if readout.attacked)
    return list(dict.fromkeys([main, *usual]))


def robust_accuracy(
    key: jax.Array,
    method: Method,
    state: State,
    scenario: Scenario,
    learned: int,
    readouts: Sequence[str],
    options: AttackOptions,
    progress: bool = False,
) -> Figures:
    """Attacks the test images of the first `learned` tasks.

    Returns:
        For each readout: `clean`, each attack, and `worst`, the worst case for each image over
        those attacks. For a readout with a surrogate, an attack is that on the surrogate. One with
        an adaptive attack also has `transfer`, the accuracy that all other attacks leave; what is
        left after each stage, which its `worst` includes; and the share lost to each cause.
    """
    sets = samples(scenario, options)[:learned]
    tasks = [data.task for data in scenario.tasks[:learned]]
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


def samples(scenario: Scenario, options: AttackOptions) -> list[ImageSet]:
    """Each task's share of the test images to attack: the same ones, whatever the seed."""
    count = -(-options.images // len(scenario.tasks)) or None
    return [
        images.select(np.sort(np.random.default_rng(0).permutation(len(images))[:count]))
        for images in evaluated(scenario)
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
        self._rules = readouts_of(self.method)
        self._causes: dict[str, dict[str, np.ndarray]] = {name: {} for name in self.readouts}
        self._calls = itertools.count()

    def run(self) -> dict[str, dict[str, np.ndarray]]:
        """For each readout and figure, a flag for each image."""
        readouts, everything = self.readouts, np.ones(len(self.images), bool)
        clean = self._try("clean", everything, lambda key, batch: batch.pixels)
        outcomes = {name: {"clean": clean[name]} for name in readouts}
        sources = {name: self._source(name) for name in readouts}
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
        for name in readouts if self.options.names else ():
            if adaptive := self._rules[name].adaptive_attack:
                outcomes[name] |= self._adapt(name, adaptive, clean[name])
        return outcomes

    def _on_head(self, readout: str, attack: str) -> Perturb:
        options = self.options
        steps = options.steps if attack == "pgd" else options.apgd_steps
        settings = self.state, self.task, options.epsilon, options.pgd_step_size
        return functools.partial(attack_head, self.method, readout, attack, steps, *settings)

    def _adapt(self, name: str, attack: AdaptiveAttack, clean: np.ndarray) -> dict[str, np.ndarray]:
        """Runs each stage on the images that are left."""
        options, standing = self.options, self._standing[name]
        stages = attack.stages(
            self.method, self.state, self.task, options.epsilon, options.apgd_steps
        )
        left = {"transfer": standing.copy()}
        for stage, runs in stages.items():
            for perturb in list(runs) * options.restarts:
                self._try(f"{stage} attack on {name}", standing.copy(), perturb)
            left[stage] = standing.copy()
        causes = {cause: clean & rows for cause, rows in self._causes[name].items()}
        return left | {"worst": standing} | causes

    def _source(self, name: str) -> str:
        """The readout whose gradient is followed. With none, a readout would merely look robust."""
        rule, is_main = self._rules[name], name == self.method.main_readout
        is_ours = type(rule).__module__.startswith("ocl_jax.")
        is_ours &= not is_main or type(self.method).predict is Method.predict
        if rule.surrogate or is_ours or not (self.options.names and len(self.images)):
            return rule.surrogate or name
        batch = next(self.images.batches(8))
        for source in dict.fromkeys([name, self.method.main_readout, *self._rules]):
            if has_gradient(self.method, source, self.state, self.task, batch):
                return source
        raise UserError(
            f"no readout of this run has a gradient for the attacks on {name} to follow; "
            "list one that has, such as Readout(), in the method's own_readouts"
        )

    def _try(self, label: str, chosen: np.ndarray, perturb: Perturb) -> dict[str, np.ndarray]:
        """Perturbs the chosen images. Returns, for each readout, those it did not get wrong."""
        rows, size = np.flatnonzero(chosen), inference.batch_size(self.images, self.method.backbone)
        size = min(size, _CPU_BATCH) if jax.default_backend() == "cpu" else size
        classes = np.flatnonzero(candidates(self.method, self.task))
        right = {name: np.ones(len(chosen), bool) for name in self._standing}
        calls = {start: next(self._calls) for start in range(0, len(rows), size)}

        def attack(start: int) -> tuple[np.ndarray, dict[str, jax.Array]]:
            here = rows[start : start + size]
            batch = self.images.take(np.pad(here, (0, size - len(here)), constant_values=-1))
            pixels = perturb(jax.random.fold_in(self.key, calls[start]), batch)
            return here, all_scores(self.method, self.state, pixels, self.task)

        hidden = None if self.progress else True  # None hides the bar except in a terminal.
        outcomes = inference.map_batches(attack, calls)
        for here, scores in tqdm.tqdm(outcomes, label, len(calls), leave=False, disable=hidden):
            labels = self.images.select(here).labels
            for name, standing in self._standing.items():
                predicted = classes[np.asarray(scores[name])[: len(here), classes].argmax(1)]
                right[name][here] = predicted == labels
                adaptive, falls = self._rules[name].adaptive_attack, ~right[name][here]
                if adaptive and adaptive.causes:
                    for cause, applies in adaptive.causes(predicted, labels, self.task).items():
                        lost = self._causes[name].setdefault(cause, np.zeros_like(standing))
                        lost[here] |= standing[here] & falls & applies
                standing[here] &= right[name][here]
        return right
