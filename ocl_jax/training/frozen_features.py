"""Embeds a run's images once, before it starts, if its backbone is frozen."""

import contextlib
import dataclasses
import logging

import numpy as np
import tqdm

from ocl_jax._text import counted
from ocl_jax.data import ImageSet, Scenario
from ocl_jax.data.feature_cache import FeatureCache
from ocl_jax.data.scenarios.scenario import evaluated, never_learned
from ocl_jax.data.tasks import blank_image
from ocl_jax.methods import Method
from ocl_jax.methods.qud.query import QueryMethod
from ocl_jax.models.pretrained import Pretrained
from ocl_jax.models.pretrained.embedding import MOST_AT_ONCE, PixelEmbedder
from ocl_jax.models.pretrained.remembering import Remembering, Table, key_of_pixels

_log = logging.getLogger(__name__)


def with_features(method: Method, scenario: Scenario, progress: bool = False) -> Method:
    """The same method, whose frozen backbone now remembers the scenario's images.

    What the feature cache lacks is embedded and added to it, so an interrupted run loses nothing.
    """
    backbone = method.backbone
    if not (isinstance(backbone, Pretrained) and backbone.frozen):
        return method
    images, embedder = _shown_as_they_are(method, scenario), PixelEmbedder(backbone)
    known: dict[bytes, np.ndarray] = {}
    cache, fresh = FeatureCache(backbone.digest, backbone.image_size), 0
    hidden = None if progress else True
    bar = tqdm.tqdm(desc="Embedding", total=len(images), leave=False, disable=hidden, delay=1)
    with contextlib.closing(cache), bar:
        for batch in images.batches(MOST_AT_ONCE):
            keyed = {key_of_pixels(image): image for image in np.asarray(batch.images)}
            known |= cache.get(list(keyed))
            if missing := [key for key in keyed if key not in known]:
                if not fresh:  # A log file gets no progress bar, and this may take hours.
                    _log.info("Embedding those of %s images that are new.", f"{len(images):,}")
                rows = embedder.pixels([keyed[key] for key in missing])
                cache.put(embedded := dict(zip(missing, rows, strict=True)))
                known |= embedded
                fresh += len(missing)
            bar.update(int(batch.mask.sum()))
    _log.info("The frozen backbone embedded %s; the cache had the others.", counted(fresh, "image"))
    table = Table(known, embedder.width)
    remembering = Remembering(backbone.weights, True, backbone.image_size, table)
    return dataclasses.replace(method, backbone=remembering)


def _shown_as_they_are(method: Method, scenario: Scenario) -> ImageSet:
    """The labeled, held-out and test images, and a pool that is queried. Others are augmented."""
    last = scenario.tasks[-1]
    sets = [*(data.labeled for data in scenario.tasks), *evaluated(scenario)]
    sets += [never_learned(scenario), *filter(None, [last.validation])]
    sets += [last.pool] if isinstance(method, QueryMethod) else []
    # Evaluation pads its batches with black images, which are looked up like any other.
    return ImageSet.join([*sets, ImageSet.of(blank_image(last.labeled.image_shape)[None])])
