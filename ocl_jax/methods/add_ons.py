"""FixMatch (Sohn et al., 2020) and SimCLR (Chen et al., 2020), as add-ons to a supervised method.

Update: the method's loss plus `weight` times one of these, on the step's unlabeled batch.

- FixMatch: the cross-entropy of a strong view with the weak view's class, where that class has a
  probability of `threshold` or more. The mean is over all images, accepted or not.
- SimCLR: each of two views must pick out the other by the cosine of their features.

Departures: the unlabeled images have passes of their own, which leave the running statistics
alone. FixMatch's softmaxes span the classes seen so far, and it keeps no average of the weights.
SimCLR has no projection head, as in OpenACL's parameter counts.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ocl_jax import _options, augment, losses
from ocl_jax._arrays import MASKED, masked_mean, split
from ocl_jax._options import option
from ocl_jax.data.tasks import Batch, Task
from ocl_jax.methods import views
from ocl_jax.methods.state import Scalars, State


@dataclasses.dataclass(frozen=True, kw_only=True)
class AddOn:
    """A loss on unlabeled images, for a method that has none of its own.

    Attributes:
        name: The loss. The config words `fixmatch` and `simclr` set it.
        weight: The weight of the add-on's loss.
        threshold: The probability from which FixMatch accepts a pseudo-label.
        temperature: The temperature of SimCLR's loss.
        crop_area: The smallest share of an image that SimCLR's crops keep.
        flip: Mirror half of the augmented views.
    """

    name: str = option("none", choices=("none", "fixmatch", "simclr"))
    weight: float = option(1.0, low=0)
    threshold: float = option(0.8, low=0, high=1)
    temperature: float = option(0.07, above=0)
    crop_area: float = option(0.08, above=0, high=1)
    flip: bool = True

    def __post_init__(self) -> None:
        _options.check(self)

    def __bool__(self) -> bool:
        return self.name != "none"

    def loss(
        self, key: jax.Array, method: Any, state: State, batch: Batch, task: Task
    ) -> tuple[jax.Array, Scalars]:
        """Returns the add-on's weighted loss on an unlabeled batch, and values to log."""
        if self.name == "simclr":
            loss, _ = simclr(key, self, method, state, batch)
            return self.weight * loss, {"simclr_loss": loss}
        weak_key, strong_key = jax.random.split(key)
        weak, strong = (
            method.logits(state, method.forward(state, pixels, batch.mask)[0])
            for pixels in (
                views.weak(weak_key, batch.pixels, self.flip),
                views.strong(strong_key, batch.pixels, self.flip),
            )
        )
        classes = method.pseudo_label_classes(task)
        loss, share = fixmatch(weak, strong, batch.mask, classes, self.threshold)
        return self.weight * loss, {"fixmatch_loss": loss, "accepted": share}


def simclr(
    key: jax.Array, add_on: AddOn, method: Any, state: State, batch: Batch
) -> tuple[jax.Array, State]:
    """Returns SimCLR's loss on a batch, with an add-on's settings, and the state after its pass."""
    twice = jnp.concatenate([batch.pixels] * 2)
    pixels = augment.random_view(key, twice, crop_area=add_on.crop_area, flip=add_on.flip)
    features, state = method.forward(state, pixels, jnp.tile(batch.mask, 2))
    first, second = split(features, [len(batch.mask)] * 2)
    loss = losses.unlabeled_contrast(first, second, temperature=add_on.temperature, mask=batch.mask)
    return loss, state


def fixmatch(
    weak: jax.Array, strong: jax.Array, mask: jax.Array, classes: jax.Array, threshold: float
) -> tuple[jax.Array, jax.Array]:
    """Returns FixMatch's loss from two views' logits `[N, C]`, and the share that it accepts."""
    weak, strong = jax.lax.stop_gradient(weak[:, : len(classes)]), strong[:, : len(classes)]
    guesses = jax.nn.softmax(jnp.where(classes, weak, MASKED))
    accepted = mask & (guesses.max(1) >= threshold)
    share = masked_mean(accepted, mask)
    loss = losses.cross_entropy(strong, guesses.argmax(1), mask=accepted, class_mask=classes)
    return share * loss, share
