"""ORCA, open-world semi-supervised learning (Cao et al., 2022), with experience replay.

Update: three terms, on two weak views of the incoming, replayed and unlabeled images. The labeled
rows' cross-entropy is eased by a margin that grows with the model's uncertainty. Each row's
prediction must agree with a partner's: one of its class if it is labeled, else its nearest row. The
mean prediction's entropy is raised. The cosine head has spare outputs for novel classes.

Departures: all layers train from scratch, the uncertainty is that of the step's unlabeled batch,
and in Task-IL the cross-entropy is confined to each row's task.
"""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from ocl_jax import losses
from ocl_jax._arrays import cosine, join, masked_mean, unit
from ocl_jax._options import option
from ocl_jax.data.tasks import Batch, Task
from ocl_jax.methods.online import parts
from ocl_jax.methods.replay import ReplayMethod
from ocl_jax.methods.state import Batches, Loss, State

_SCALE = 10.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ORCA(ReplayMethod):
    """ORCA, an open-world semi-supervised method, with replay.

    Attributes:
        novel_classes: The number of spare outputs for novel classes. The data set's word sets it to
            the number of unknown classes.
        largest_margin: The cap on the uncertainty margin, which eases the labeled loss.
        pair_weight: The weight of the agreement between each image and its nearest neighbour in the
            batch.
        flip: Mirror half of the augmented views.
    """

    uses_unlabeled: ClassVar[bool] = True

    novel_classes: int = option(20, low=1, high=20_000)
    largest_margin: float = option(0.5, low=0, high=1)
    pair_weight: float = option(1.0, low=0)
    flip: bool = True

    def init_head(self, key: jax.Array, features: int) -> jax.Array:
        """Returns a unit vector for each class and for each spare output."""
        shape = self.num_classes + self.novel_classes, features
        return unit(jax.random.uniform(key, shape, minval=-1))

    def logits(self, state: State, features: jax.Array) -> jax.Array:
        """Returns the scaled cosines of features `[N, d]` to the classes and the spare outputs."""
        return losses.proxy_logits(features, state.params["head"], scale=_SCALE)

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Returns the eased cross-entropy plus the pairwise loss, less the mean's entropy."""
        replay_key, view_key, pair_key = jax.random.split(key, 3)
        labeled, rows = parts.all_rows(replay_key, self, state, batches, task)
        features, state = parts.two_views(view_key, self, state, rows, self.flip)
        logits, count = [self.logits(state, x) for x in features], len(labeled.mask)
        first, second = map(jax.nn.softmax, logits)

        doubt = jax.lax.stop_gradient(masked_mean(1 - first[count:].max(1), rows.mask[count:]))
        supervised = self.eased_cross_entropy(logits[0][:count], labeled, task, doubt)
        chosen = partners(pair_key, features[0], labeled.labels, rows.mask)
        overlap = (first * second[chosen]).sum(1)
        pairs = masked_mean(-jnp.log(jnp.maximum(overlap, 1e-12)), rows.mask)
        entropy = parts.entropy_of_mean(first, rows.mask)
        scalars = {"pair_loss": pairs, "entropy": entropy, "uncertainty": doubt}
        return supervised + self.pair_weight * pairs - entropy, (state, scalars)

    def eased_cross_entropy(
        self, logits: jax.Array, batch: Batch, task: Task, uncertainty: jax.Array
    ) -> jax.Array:
        """Returns the cross-entropy after a margin is added to each true class's logit."""
        margin = _SCALE * jnp.minimum(uncertainty, self.largest_margin)
        eased = logits + margin * jax.nn.one_hot(batch.labels, logits.shape[1])
        return self.cross_entropy(eased, batch, task)


def partners(key: jax.Array, features: jax.Array, labels: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns each row's partner `[N]`: a row of its class if labeled, else its nearest row.

    The first rows are those with `labels`. A row with no other choice takes itself.
    """
    count, labeled = len(features), len(labels)
    same = jnp.pad(labels[:, None] == labels, [(0, 0), (0, count - labeled)])
    by_chance = jnp.where(same, jax.random.uniform(key, same.shape), -3)
    scores = join([by_chance, cosine(features[labeled:], features)])
    return jnp.where(jnp.eye(count, dtype=bool), -2, jnp.where(mask, scores, -3)).argmax(1)
