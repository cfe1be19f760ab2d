"""Refuses a user's scenario that would be tested on images that it learns from."""

from collections.abc import Iterable

import numpy as np

from ocl_jax.data import copies
from ocl_jax.data.scenarios.scenario import Scenario
from ocl_jax.data.tasks import ImageSet
from ocl_jax.errors import UserError


def require_unseen_tests(scenario: Scenario, usual: Scenario, tuning: bool) -> None:
    """Refuses a scenario whose test images have the pixels of images that it learns from.

    A published data set may have a few images in both of its parts. Those of `usual`, from which
    the scenario was built, may stay, and so may a changed copy of each in every task. While
    `tuning`, the validation images are the test images.
    """
    published = _learned(usual, tuning) & _tested(usual)
    leaked = (_learned(scenario, tuning) & _tested(scenario)) - published
    if len(leaked) > len(published) * len(scenario.test):
        raise UserError(
            f"{len(leaked):,} test images of the scenario are also among its labeled, unlabeled or "
            "validation images; take the test images from usual.test, and from nowhere else"
        )


def _tested(scenario: Scenario) -> set[bytes]:
    return _contents([*scenario.test, *filter(None, [scenario.novel])])


def _learned(scenario: Scenario, tuning: bool) -> set[bytes]:
    pool = scenario.unlabeled
    sets = [*scenario.labeled, *([pool] if isinstance(pool, ImageSet) else pool or ())]
    return _contents(sets if tuning else [*sets, *scenario.validation])


def _contents(sets: Iterable[ImageSet]) -> set[bytes]:
    batches = (batch for images in sets for batch in images.batches(256))
    blocks = (np.asarray(batch.images[batch.mask]) for batch in batches)
    return {digest for block in blocks for digest in copies.digests(block) if digest}
