"""Many small views of each image, and the contrastive loss in which they must find each other.

A view at half the side costs a quarter as much as the image.
"""

import dataclasses

import jax
import jax.numpy as jnp

from ocl_jax import augment, losses
from ocl_jax._arrays import unit, zero_masked_rows
from ocl_jax.data.tasks import Batch, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods.base import Method
from ocl_jax.methods.state import State

_HIDDEN, _PROJECTED = 256, 128


@dataclasses.dataclass(frozen=True)
class SmallViews:
    """Strong crops with colour jitter, at a share of the image's sides.

    Attributes:
        shrink: Divides the sides.
        crop_area: The smallest share of an image that a view keeps.
        flip: Mirror half of the views.
    """

    shrink: int
    crop_area: float
    flip: bool

    def check(self, data: TaskData) -> None:
        """Refuses views that would have no pixels."""
        if self.shrink > (side := min(data.labeled.image_shape[:2])):
            raise UserError(f"view_shrink must be at most {side}, the side of the images")

    def features(
        self, key: jax.Array, method: Method, state: State, batch: Batch, count: int
    ) -> jax.Array:
        """Returns `[count, N, d]`. The norm statistics are dropped: no test image is so small."""
        tiled, shrink = Batch.join([batch] * count), self.shrink
        pixels = augment.random_view(
            key, tiled.pixels, crop_area=self.crop_area, flip=self.flip, grayscale=0.1
        )
        rows, columns = (side // shrink for side in pixels.shape[1:3])
        blocks = pixels[:, : rows * shrink, : columns * shrink]
        small = blocks.reshape(-1, rows, shrink, columns, shrink, 3).mean((2, 4))
        features, _ = method.forward(state, small, tiled.mask)
        return features.reshape(count, len(batch.mask), -1)


def init_head(key: jax.Array, name: str, shape: tuple[int, int]) -> dict[str, jax.Array]:
    """Returns a classifier of this name and shape `(d, outputs)`, and the projection's layers."""
    shapes = {name: shape, "hidden": (shape[0], _HIDDEN), "projection": (_HIDDEN, _PROJECTED)}
    return {
        name: jax.random.normal(key, shape) / shape[0] ** 0.5
        for key, (name, shape) in zip(jax.random.split(key, 3), shapes.items(), strict=True)
    }


def contrast(state: State, views: jax.Array, mask: jax.Array, temperature: float) -> jax.Array:
    """Returns `view_contrast` of features `[views, N, d]`, after the projection head.

    That has two layers, the first of them standardised over the real rows.
    """
    head, real = state.params["head"], jnp.tile(mask, len(views))
    hidden = zero_masked_rows(views.reshape(len(real), -1), real) @ head["hidden"]
    share = real / jnp.maximum(real.sum(), 1)
    hidden -= share @ hidden
    hidden *= jax.lax.rsqrt(share @ hidden**2 + 1e-5)
    points = jax.nn.relu(hidden) @ head["projection"]
    return view_contrast(points.reshape(*views.shape[:2], -1), mask, temperature)


def view_contrast(points: jax.Array, mask: jax.Array, temperature: float) -> jax.Array:
    """Each of `[views, N, d]` must pick its image, by its cosine to the mean of each's other views.

    >>> round(float(view_contrast(jnp.ones((4, 3, 2)), jnp.ones(3, bool), 0.15)), 3)  # log 3
    1.099
    """
    points = unit(points)
    cosines = jnp.einsum("vnd,vmd->vnm", points, unit(points.sum(0) - points))
    images = jnp.arange(len(mask))
    return jax.vmap(
        lambda view: losses.cross_entropy(view / temperature, images, mask=mask, class_mask=mask)
    )(cosines).mean()
