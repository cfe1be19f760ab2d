"""The anchor-based query of the unlabeled pool (CIL-QUD, 3.2 and 5.4).

The stored images are the anchors. Class by class, each takes its share of `queried_per_class` from
the images that are left. The state keeps their places in the pool, not the images.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax import neighbors
from ocl_jax._options import MOST_REPEATS, option
from ocl_jax.data.tasks import Batch, ImageSet, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods.inference import batch_size, logits_of, map_images
from ocl_jax.methods.offline.base import OfflineMethod
from ocl_jax.methods.offline.exemplars import ExemplarMethod, generator
from ocl_jax.methods.qud import anchors
from ocl_jax.methods.state import State
from ocl_jax.models import ResNet

_SMALLEST_BLOCK = 4096
_SHEET_ROWS, _SHEET_COLUMNS = 20, 12


@dataclasses.dataclass(frozen=True, kw_only=True)
class QueryMethod(ExemplarMethod):
    """A method whose stored images, its anchors, query the pool for unlabeled images.

    Attributes:
        query: How unlabeled images are chosen: nearest to an anchor in feature space, by the
            largest logit of a class, or at random.
        queried_per_class: The number of unlabeled images that each class's anchors share.
        anchors: How the anchors are chosen: at random, by the highest entropy, or by selection via
            proxy (SVP).
        svp_width: The width of SVP's network.
        svp_blocks: The number of blocks in each of the three stages of SVP's network.
        svp_epochs: The number of epochs for which SVP's network trains.
    """

    uses_unlabeled: ClassVar[bool] = True

    query: str = option("knn", choices=("knn", "largest_logit", "random"))
    queried_per_class: int = option(5000, low=1, high=10**6)
    anchors: str = option("random", choices=("random", "entropy", "svp"))
    svp_width: int = option(16, low=1, high=4096)
    svp_blocks: int = option(3, low=1, high=256)
    svp_epochs: int = option(20, low=2, high=MOST_REPEATS)

    @property
    def anchors_per_class(self) -> int:
        """The number of a class's anchors: its stored images, or one if it has none."""
        return self.stored_per_class or 1

    @property
    def quotas(self) -> np.ndarray:
        """How many images each anchor of a class takes. They differ by at most one."""
        share, rest = divmod(self.queried_per_class, self.anchors_per_class)
        return share + (np.arange(self.anchors_per_class) < rest)

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Adds `queried`, `[anchors, k]`: the pool positions that each anchor took, or -1."""
        shape = self.num_classes * self.anchors_per_class, self.quotas.max()
        return super().init(key, image_shape).keeping(queried=jnp.full(shape, -1, jnp.int32))

    def check(self, tasks: Sequence[TaskData]) -> None:
        """Refuses a pool that is too small, and warns if the query takes over a third of it."""
        super().check(tasks)
        if not all(_is_same(data.pool, tasks[0].pool) for data in tasks):
            raise UserError(
                f"{type(self).__name__} queries one pool for all classes so far, "
                "but these tasks each have unlabeled images of their own"
            )
        classes, size = int(tasks[-1].task.seen.sum()), len(tasks[-1].pool)
        wanted = classes * self.queried_per_class
        tenth = size // classes // 10
        advice = "give it a larger pool"
        if tenth:
            advice += f", or take a tenth with --config.method.queried_per_class={tenth}"
        if wanted > size:
            raise UserError(
                f"the query takes {wanted:,} unlabeled images, {self.queried_per_class:,} for each "
                f"of {classes} classes, but the pool has {size:,}; {advice}"
            )
        if 3 * wanted > size:
            logging.getLogger(__name__).warning(
                "Warning: the query takes %.0f%% of the pool, so it hardly selects; %s.",
                *(100 * wanted / size, advice),
            )

    def priorities(self, key: jax.Array, state: State, data: TaskData) -> np.ndarray:
        """Random numbers, the primary head's entropy, or a small network's forgetting events."""
        chance = super().priorities(key, state, data)
        if self.anchors == "entropy":
            return anchors.entropy(
                logits_of(self, state, data.labeled)[:, np.asarray(data.task.seen)]
            )
        if self.anchors == "svp":
            history = anchors.proxy_history(key, svp_selector(self), data)
            # `chance` is below 1, so it only breaks the many ties.
            return anchors.forgetting_events(history) + chance
        return chance

    def query_features(self, state: State, pixels: jax.Array) -> jax.Array:
        """Returns the features `[N, d]` in which anchors and the pool's images are compared."""
        return self.embed(state, pixels)

    def anchor_features(self, state: State, classes: jax.Array) -> np.ndarray:
        """Returns the `query_features` of the anchors of the classes in a `[C]` mask."""
        embed = functools.partial(self.query_features, state)
        return map_images(embed, self.stored(state, classes), self.backbone)

    def run_query(
        self, key: jax.Array, state: State, data: TaskData
    ) -> tuple[neighbors.Found, np.ndarray]:
        """Queries afresh for every class seen so far. Also returns the anchors' own features."""
        seen = np.repeat(np.asarray(data.task.seen), self.anchors_per_class)
        stored = self.anchor_features(state, data.task.seen)
        own = np.zeros((len(seen), stored.shape[1]), np.float32)
        own[seen] = stored
        quotas = np.tile(self.quotas, self.num_classes) * seen
        positions, targets, turns = np.arange(len(data.pool)), own, np.arange(len(own))
        if self.query == "random":
            # The anchors still share these out by distance, which gives each a task for CEM.
            # The classes take turns, or else the last ones would get only what no other wants.
            positions = generator(key).choice(positions, quotas.sum(), replace=False)
            turns = turns.reshape(self.num_classes, -1).T.ravel()
        elif self.query == "largest_logit":
            # A logit's gradient in the features is its class's weights; the bias changes no rank.
            weights = jax.jacrev(lambda f: self.logits(state, f[None])[0])(jnp.asarray(own[0]))
            targets = np.repeat(weights, self.anchors_per_class, axis=0)
        embed = functools.partial(self.query_features, state)
        inner_product = self.query == "largest_logit"
        found = search(
            embed, self.backbone, data.pool, positions, targets[turns], quotas[turns], inner_product
        )
        if self.query == "random":
            found = jax.tree.map(lambda x: x[np.argsort(turns)], found)
        return found, own

    def queried_images(self, state: State, data: TaskData, classes: jax.Array) -> ImageSet:
        """What the classes in a `[C]` mask fetched. A label is the image's place in `queried`."""
        queried = np.array(state.extras["queried"])
        quotas = (np.asarray(classes)[:, None] * self.quotas).reshape(-1, 1)
        places = np.flatnonzero(np.arange(queried.shape[1]) < quotas).astype(np.int32)
        return dataclasses.replace(data.pool.select(queried.ravel()[places]), labels=places)

    def contact_sheet(self, state: State, data: TaskData) -> Batch | None:
        """Some anchors, spread over the classes, each followed by the best that it fetched."""
        stored = self.stored(state, data.task.seen)
        fetched = np.array(state.extras["queried"])[: len(stored), :_SHEET_COLUMNS]
        classes = np.flatnonzero(data.task.seen)
        classes = classes[:: -(-len(classes) // _SHEET_ROWS)]
        each = min(_SHEET_ROWS // len(classes), int((self.quotas > 0).sum()))
        rows = (classes[:, None] * self.anchors_per_class + np.arange(each)).ravel()
        fetched = np.where(fetched[rows] < 0, -1, fetched[rows] + len(stored))
        return ImageSet.join([stored, data.pool]).take(np.column_stack([rows, fetched]))


def svp_selector(method: QueryMethod) -> OfflineMethod:
    """The small network whose forgetting events choose the anchors."""
    shared = ("num_classes", "num_tasks", "crop_padding", "flip")
    backbone = ResNet(method.svp_width, (method.svp_blocks,) * 3, preactivation=True)
    fields = {name: getattr(method, name) for name in shared}
    return OfflineMethod(backbone=backbone, learning_rate=0.1, epochs=method.svp_epochs, **fields)


def search(
    embed: Callable[[jax.Array], jax.Array],
    backbone: nn.Module,
    pool: ImageSet,
    positions: np.ndarray,
    targets: np.ndarray,
    quotas: np.ndarray,
    inner_product: bool = False,
) -> neighbors.Found:
    """Streams the pool's images at `positions` past anchors `[A, d]`, one block at a time."""
    found = neighbors.start_query(jnp.asarray(targets), int(quotas.max()))
    size = block_size(pool, backbone, found.rows.size)
    positions = positions[np.argsort(pool.rows[positions])]  # Reads a mapped file in order.
    for start in range(0, len(positions), size):
        block = positions[start : start + size]
        features = map_images(embed, pool.select(block), backbone)
        padding = [(0, size - len(block)), (0, 0)]
        found = neighbors.offer(
            found,
            targets,
            np.pad(features, padding),
            np.pad(block.astype(np.int32), padding[0], constant_values=-1),
            quotas=quotas,
            inner_product=inner_product,
        )
    return found


def block_size(pool: ImageSet, backbone: nn.Module, wanted: int) -> int:
    """How many of the pool's images a query for `wanted` of them considers at once."""
    size = min(len(pool), max(_SMALLEST_BLOCK, wanted))
    return size + -size % batch_size(pool, backbone)


def _is_same(a: ImageSet, b: ImageSet) -> bool:
    """Judged by the rows, and by the pixels of a few of them."""
    some = np.linspace(0, len(a) - 1, min(len(a), 16), dtype=int)
    return np.array_equal(a.rows, b.rows) and np.array_equal(
        a.take(some).images, b.take(some).images
    )
