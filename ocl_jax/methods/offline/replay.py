"""ER and DER++ with many epochs a task, as Buzzega et al. (2020) run them.

Update: the online method's, on cropped and flipped images, with a softmax over all outputs. Every
epoch offers its images to one reservoir, and DER++ stores the logits that they had in that step.
The schedule, the optimiser and the choice of the best epoch are the offline protocol's.
"""

import dataclasses
from typing import ClassVar

import jax

from ocl_jax import augment
from ocl_jax._options import MOST_IN_A_BATCH, option
from ocl_jax.data.tasks import Batch
from ocl_jax.methods.offline.base import OfflineMethod
from ocl_jax.methods.online.der import DER
from ocl_jax.methods.online.er import ER
from ocl_jax.methods.replay import ReplayMethod


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OfflineReplay(OfflineMethod, ReplayMethod):
    """Replay from a reservoir, in the offline protocol."""

    trains_future_outputs: ClassVar[bool] = True

    learning_rate: float = option(0.03, low=0)
    replay_size: int = option(128, low=1, high=MOST_IN_A_BATCH)

    def _augmented(self, key: jax.Array, batch: Batch) -> Batch:
        batch, key = super()._augmented(key, batch), jax.random.fold_in(key, 1)
        images = augment.crop_and_flip(key, batch.images, padding=self.crop_padding, flip=self.flip)
        return batch.replace(images=images)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OfflineER(_OfflineReplay, ER):
    """Experience replay, offline."""

    loss = ER.loss


@dataclasses.dataclass(frozen=True, kw_only=True)
class OfflineDER(_OfflineReplay, DER):
    """DER++ offline; with a `label_weight` of 0, DER."""

    logit_weight: float = option(0.1, low=0)
    label_weight: float = option(0.5, low=0)

    loss = DER.loss
