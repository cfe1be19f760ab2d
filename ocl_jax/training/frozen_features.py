"""Embeds a run's images once, before it starts, if its backbone is frozen."""

import dataclasses
import logging

import tqdm

from ocl_jax._text import counted
from ocl_jax.data import ImageSet, Scenario
from ocl_jax.data.scenarios.scenario import evaluated, never_learned
from ocl_jax.data.tasks import blank_image
from ocl_jax.methods import Method
from ocl_jax.methods.cached_backbone import Cached, FeatureTable
from ocl_jax.methods.qud.query import QueryMethod
from ocl_jax.models.pretrained import Pretrained

_log = logging.getLogger(__name__)


def with_features(method: Method, scenario: Scenario, progress: bool = False) -> Method:
    """Returns the same method, whose frozen backbone knows the features of the scenario's images.

    What the feature cache lacks is embedded and added to it, so an interrupted run loses nothing.
    """
    backbone = method.backbone
    # A subclass may compute other features from the same weights.
    if type(backbone) is not Pretrained or not backbone.frozen:
        return method
    table = FeatureTable(backbone)
    if not backbone.adapter:  # Its features are known only once it has been trained.
        _embed(table, _shown_as_they_are(method, scenario), progress)
    cached = Cached(backbone.weights, True, backbone.image_size, backbone.adapter, table=table)
    return dataclasses.replace(method, backbone=cached)


def _embed(table: FeatureTable, images: ImageSet, progress: bool) -> None:
    fresh, hidden = 0, None if progress else True
    bar = tqdm.tqdm(desc="Embedding", total=len(images), leave=False, disable=hidden, delay=1)

    def count(done: int, embedded: int) -> None:
        nonlocal fresh
        if embedded and not fresh:  # A log file gets no progress bar, and this may take hours.
            _log.info("Embedding those of %s images that are new.", f"{len(images):,}")
        fresh += embedded
        bar.update(done)

    with bar:
        table.features(images, count)
    _log.info("The frozen backbone embedded %s; the cache had the others.", counted(fresh, "image"))


def _shown_as_they_are(method: Method, scenario: Scenario) -> ImageSet:
    """The labeled, held-out and test images, and a pool that is queried."""
    last = scenario.tasks[-1]
    sets = [*(data.labeled for data in scenario.tasks), *evaluated(scenario)]
    sets += [never_learned(scenario), *filter(None, [last.validation])]
    sets += [last.pool] if isinstance(method, QueryMethod) else []
    # Evaluation pads its batches with black images, which are looked up like any other.
    return ImageSet.join([*sets, ImageSet.of(blank_image(last.labeled.image_shape)[None])])
