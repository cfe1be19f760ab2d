"""AutoNovel, novel class discovery by rank statistics (Han et al., 2020), with experience replay.

Update: on two weak views, the cross-entropy of the labeled rows; a binary cross-entropy that makes
a second head cluster together the unlabeled images whose `top_features` largest features are the
same set; and the squared difference of each head's two softmaxes, at a weight that ramps up.

Departures: SimCLR replaces the rotation pre-training, nothing is frozen, the ramp advances with the
tasks, and the second head has an output for every class, as the pool holds known classes too.
"""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ocl_jax._arrays import masked_mean
from ocl_jax._options import option
from ocl_jax.data.tasks import Task
from ocl_jax.methods.online import parts
from ocl_jax.methods.online.pretraining import PretrainedMethod
from ocl_jax.methods.state import Batches, Loss, State
from ocl_jax.models.layers import kernel_init


@dataclasses.dataclass(frozen=True, kw_only=True)
class AutoNovel(PretrainedMethod):
    """AutoNovel, with replay. It predicts with its first head.

    Attributes:
        novel_classes: The number of spare outputs for novel classes. The data set's word sets it to
            the number of unknown classes.
        top_features: Two images count as similar if they have the same set of this many largest
            features.
        consistency_weight: The full weight of the consistency between two views.
        ramp: The share of the tasks after which that weight is reached.
    """

    novel_classes: int = option(20, low=1, high=20_000)
    top_features: int = option(5, low=1)
    consistency_weight: float = option(50.0, low=0)
    ramp: float = option(0.75, above=0)

    def init_head(self, key: jax.Array, features: int) -> Any:
        """Returns the parameters of two heads: one that classifies, and one that clusters."""
        key, cluster_key = jax.random.split(key)
        clusters = self._cluster_head().init(cluster_key, jnp.zeros((1, features)))
        return {**super().init_head(key, features), "clusters": clusters}

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Returns the sum of the cross-entropy, the clustering loss and the views' consistency."""
        replay_key, view_key = jax.random.split(key)
        labeled, rows = parts.all_rows(replay_key, self, state, batches, task)
        features, state = parts.two_views(view_key, self, state, rows, self.flip)
        logits, count = self.logits(state, features), len(labeled.mask)
        outputs: Any = self._cluster_head().apply(state.params["head"]["clusters"], features)
        known, clusters = jax.nn.softmax(logits), jax.nn.softmax(outputs)

        similar = same_top_features(features[0, count:], self.top_features)
        pairs = rows.mask[count:, None] & rows.mask[count:]
        overlap = jnp.clip(clusters[0, count:] @ clusters[1, count:].T, 0, 1)
        rank = masked_mean(-jnp.log(jnp.where(similar, overlap, 1 - overlap) + 1e-7), pairs)
        gaps = [jnp.square(first - second).mean(1) for first, second in (known, clusters)]
        consistency = masked_mean(gaps[0] + gaps[1], rows.mask)
        supervised = self.cross_entropy(logits[0, :count], labeled, task)
        scalars = {"rank_loss": rank, "consistency": consistency}
        scalars["similar_pairs"] = masked_mean(similar, pairs & ~jnp.eye(len(pairs), dtype=bool))
        return supervised + rank + self.ramped_weight(task) * consistency, (state, scalars)

    def ramped_weight(self, task: Task) -> jax.Array:
        """Returns the consistency's weight, which is whole after a share `ramp` of the tasks."""
        progress = jnp.minimum(task.index / self.num_tasks / self.ramp, 1)
        return self.consistency_weight * jnp.exp(-5 * (1 - progress) ** 2)

    def _cluster_head(self) -> nn.Dense:
        return nn.Dense(self.num_classes + self.novel_classes, kernel_init=kernel_init)


def same_top_features(features: jax.Array, count: int) -> jax.Array:
    """Returns `[N, N]`: whether two rows of `[N, d]` have the same `count` largest features."""
    places = jnp.sort(jax.lax.top_k(features, min(count, features.shape[1]))[1])
    return (places[:, None] == places).all(2)
