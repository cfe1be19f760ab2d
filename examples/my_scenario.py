"""A domain-incremental scenario: every task has all classes, turned by another quarter."""

import numpy as np

from ocl_jax.data import ImageSet, Scenario, ScenarioBuilder
from ocl_jax.methods import option
from ocl_jax.presets import online_config
from ocl_jax.training import register


@register("rotations")
class Rotations(ScenarioBuilder):
    turns: int = option(4, low=1, high=4)  # --config.scenario.turns

    def build(self, usual, seed):
        labeled, test = ImageSet.join(usual.labeled), ImageSet.join(usual.test)
        order = np.random.default_rng(seed).permutation(len(labeled))
        shares = [labeled.select(rows) for rows in np.array_split(order, self.turns)]
        return Scenario(
            class_names=usual.class_names,
            labeled=[turned(share, turn) for turn, share in enumerate(shares)],
            test=[turned(test, turn) for turn in range(self.turns)],
            unlabeled=usual.unlabeled,
            task_names=[f"{90 * turn} degrees" for turn in range(self.turns)],
        )


def turned(images, turn):
    pixels = images.take(np.arange(len(images))).images
    return ImageSet.of(np.rot90(pixels, turn, axes=(1, 2)), images.labels)


def get_config(words=""):
    variants = {"": {"scenario.name": "rotations"}}
    return online_config("er", f"class_il,{words}", variants, tuned_as="er")
