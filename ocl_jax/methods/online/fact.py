"""FACT, forward compatible training (Zhou et al., 2022), with experience replay.

Update: a cosine head's cross-entropy over the seen classes, plus `virtual_weight` times three terms
that keep room for classes to come, which are the head's other outputs. With its own class masked,
an image must go to its nearest virtual class. A mixture of two classes' activations must go to its
nearest virtual class, and with that one masked, to its nearest seen class.

Departures: it trains on every task, where the original stops after the first, with one trainable
head, and predicts by the plain cosine. Unlabeled images serve only its pre-training. A backbone
other than the ResNet is mixed at its features.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from ocl_jax import losses
from ocl_jax._arrays import MASKED
from ocl_jax._options import option
from ocl_jax.data.tasks import Batch, Task
from ocl_jax.methods.online.parts import random_order
from ocl_jax.methods.online.pretraining import PretrainedMethod
from ocl_jax.methods.state import Batches, Loss, State
from ocl_jax.models import ResNet, sharding

_SCALE = 16.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class FACT(PretrainedMethod):
    """Forward compatible training, with replay.

    Attributes:
        novel_classes: The number of spare outputs for novel classes. The data set's word sets it to
            the number of unknown classes.
        virtual_weight: The weight of the losses on virtual classes (gamma in the paper).
        mixup_alpha: The parameter of the Beta distribution from which mixtures are drawn.
    """

    novel_classes: int = option(20, low=1, high=20_000)
    virtual_weight: float = option(0.001, low=0)
    mixup_alpha: float = option(0.5, above=0)

    @property
    def streams_unlabeled(self) -> bool:
        """Always false, since FACT uses unlabeled images only to pre-train."""
        return False

    def init_head(self, key: jax.Array, features: int) -> jax.Array:
        """Returns orthogonal weights for the classes and for the virtual ones."""
        shape = self.num_classes + self.novel_classes, features
        return jax.nn.initializers.orthogonal(column_axis=0)(key, shape)

    def logits(self, state: State, features: jax.Array) -> jax.Array:
        """Returns the scaled cosines of features `[N, d]` to the real and the virtual classes."""
        return losses.proxy_logits(features, state.params["head"], scale=_SCALE)

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Returns the cross-entropy plus three virtual terms, on incoming and replayed images."""
        replay_key, pair_key, share_key = jax.random.split(key, 3)
        batch = Batch.join([batches["labeled"], self.replay(replay_key, state, task)])
        features, state = self.forward(state, batch.pixels, batch.mask)
        logits, seen = self.logits(state, features), jnp.pad(task.seen, (0, self.novel_classes))
        supervised = self.cross_entropy(jnp.where(seen, logits, MASKED), batch, task)

        partners = _shuffle_real_rows(pair_key, batch.mask)
        share = mixing_share(share_key, self.mixup_alpha)
        own = jnp.eye(len(partners))
        mixing = share * own + (1 - share) * own[partners]
        mixed = self.logits(state, self._mixed_features(state, batch, features, mixing))
        differ = batch.mask & (batch.labels != batch.labels[partners])
        terms = virtual_losses(logits, mixed, batch, differ, seen)
        return supervised + self.virtual_weight * terms.sum(), (state, {"virtual": terms.sum()})

    def _mixed_features(
        self, state: State, batch: Batch, features: jax.Array, mixing: jax.Array
    ) -> jax.Array:
        if not isinstance(self.backbone, ResNet):
            return mixing @ features
        variables = {"params": state.params["backbone"], "batch_stats": state.batch_stats}
        apply = functools.partial(self.backbone.apply, variables, mutable=["batch_stats"])
        return sharding.over_rows(
            lambda x, mask: apply(x, mask, True, jnp.pad(mixing, (0, len(x) - len(mixing)))),
            batch.pixels,
            batch.mask,
        )[0]


def virtual_losses(
    logits: jax.Array, mixed: jax.Array, batch: Batch, differ: jax.Array, seen: jax.Array
) -> jax.Array:
    """Returns FACT's L2, L3 and L4, `[3]`. `differ` marks the mixtures of two different classes."""

    def nearest(z: jax.Array, among: jax.Array) -> jax.Array:
        return jnp.where(among, z, MASKED).argmax(1)

    def without(labels: jax.Array) -> jax.Array:
        return labels[:, None] != jnp.arange(len(seen))

    virtual, loss = nearest(mixed, ~seen), losses.cross_entropy
    return jnp.stack(
        [
            loss(logits, nearest(logits, ~seen), mask=batch.mask, class_mask=without(batch.labels)),
            loss(mixed, virtual, mask=differ),
            loss(mixed, nearest(mixed, seen), mask=differ, class_mask=without(virtual)),
        ]
    )


def mixing_share(key: jax.Array, alpha: float) -> jax.Array:
    """Draws from Beta(alpha, alpha) without the loops of `jax.random.beta`, which stall a GPU."""
    quantiles = scipy.special.betaincinv(alpha, alpha, (np.arange(1024) + 0.5) / 1024)
    return jax.random.choice(key, quantiles)


def _shuffle_real_rows(key: jax.Array, mask: jax.Array) -> jax.Array:
    return random_order(key, mask)[jnp.argsort(jnp.argsort(~mask))]
