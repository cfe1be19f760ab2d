"""What CIL-QUD+ and OpenACL-Free share: unlabeled images in the place of stored ones.

A cosine head classifies every image, with each class's share of the batch discounted. It has a
column for the unlabeled images, the background, which counts as the oldest class. An unlabeled
image's label is the previous network's guess among the background and the old classes. On all but
the new images, logits and features stay near that network's. Moving means give the answers.
"""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax

from ocl_jax import losses
from ocl_jax._arrays import MASKED, exact_product, masked_mean, unit
from ocl_jax._options import option
from ocl_jax.data.tasks import Batch, Task, TaskData
from ocl_jax.methods import all_layers
from ocl_jax.methods.base import Method
from ocl_jax.methods.inference import feature_width
from ocl_jax.methods.moving_means import MovingMeans, blank, directions
from ocl_jax.methods.readout import Readout
from ocl_jax.methods.state import Figures, Scalars, State, network

_SCALE = 8.0
_UNSTORED_SHARE = 1 / 3  # What the old classes count beside the new, if none of them is stored.


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackgroundMethod(Method):
    """A method that learns unlabeled images as a background class, and distils on them.

    Attributes:
        regularizer_weight: The weight of the distillation of logits.
        feature_weight: The weight of the distillation of features.
        background_weight: The weight of the cross-entropy on unlabeled images. 0 leaves it out, and
            the background class with it.
        flip: Mirror half of the augmented views, and classify the mean of the features of a test
            image and of its mirror image.
        all_layers: Give the moving means the features of the backbone's earlier layers too.
        shrinkage: Added to each variance of the moving means, as a share of the mean variance.
        drift_ridge: How strongly the map that moves the means is drawn towards the identity.
    """

    refuses_recurring_classes: ClassVar[str] = MovingMeans.refuses_recurring_classes

    regularizer_weight: float = option(0.5, low=0)
    feature_weight: float = option(0.25, low=0)
    background_weight: float = option(0.5, low=0)
    flip: bool = True
    all_layers: bool = False
    shrinkage: float = option(0.5, low=0)
    drift_ridge: float = option(1e-4, above=0)

    def disclosures(self) -> list[str]:
        """Lists what the method uses beyond the protocol, such as mirrored test images."""
        return super().disclosures() + (["a mirrored view of each test image"] if self.flip else [])

    # The model.

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state, with places for the previous network and the Gaussians."""
        state = super().init(key, image_shape)
        width = self._embedded_width(state, image_shape, len(state.params["head"]["kernel"]))
        return state.keeping(teacher=network(state), gaussians=blank(self.num_classes, width))

    def init_head(self, key: jax.Array, features: int) -> dict[str, jax.Array]:
        """Returns the head: a direction for each class, and a last one for the background."""
        return {"kernel": jax.random.normal(key, (features, self.num_classes + 1)) / features**0.5}

    def _embedded_width(self, state: State, image_shape: Sequence[int], own: int) -> int:
        return feature_width(self, state, image_shape) if self.all_layers else own

    def embed(self, state: State, pixels: jax.Array) -> jax.Array:
        """Returns the backbone's features `[N, d]`, with `all_layers` joined by earlier layers'."""
        if self.all_layers:
            return all_layers.features(self.backbone, network(state), pixels, self.flip)
        return super().embed(state, pixels)

    def last_layer(self, state: State, pixels: jax.Array) -> jax.Array:
        """Returns the backbone's own features `[N, d]` of images, in inference mode."""
        return super().embed(state, pixels) if self.all_layers else self.embed(state, pixels)

    def _test_features(self, state: State, pixels: jax.Array, features: jax.Array) -> jax.Array:
        if self.all_layers or not self.flip:  # With all layers, `embed` has mirrored the images.
            return features
        return (features + self.embed(state, pixels[:, :, ::-1])) / 2

    def outputs(self, state: State, features: jax.Array) -> jax.Array:
        """Returns the scaled cosines `[N, C + 1]` to each class and to the background."""
        weights = unit(state.params["head"]["kernel"].T).T
        return _SCALE * exact_product(directions(features[:, : len(weights)]), weights)

    def logits(self, state: State, features: jax.Array) -> jax.Array:
        """Returns the scaled cosines `[N, C]` to each class, without the background."""
        return self.outputs(state, features)[:, :-1]

    @property
    def moving_means(self) -> MovingMeans:
        """The readout of class Gaussians, by which the method predicts."""
        return MovingMeans(shrinkage=self.shrinkage, drift_ridge=self.drift_ridge)

    @property
    def main_readout(self) -> str:
        """The name of the moving means."""
        return MovingMeans.name

    def own_readouts(self) -> Sequence[Readout]:
        """Lists the moving means and the head."""
        return self.moving_means, Readout()

    # Training.

    def begin_task(self, key: jax.Array, state: State, data: TaskData) -> tuple[State, Figures]:
        """Freezes the network as the teacher."""
        return super().begin_task(key, state.keeping(teacher=network(state)), data)

    def priors(self, new: int, stored: int, task: Task) -> jax.Array:
        """Returns the log-shares `[C + 1]` of a batch with so many new and stored images.

        A class that is still to come has none, and the background has none without its weight.
        """
        earlier = task.seen & ~task.current
        old = (stored or _UNSTORED_SHARE * new) / earlier.sum()
        shares = jnp.where(earlier, old, new / task.current.sum())
        priors = jnp.log(jnp.append(shares, self.background_weight * (new + stored) or 1))
        return jnp.where(jnp.append(task.seen, self.background_weight > 0), priors, MASKED)

    def terms(
        self,
        state: State,
        features: jax.Array,
        taught: jax.Array | None,
        batch: Batch,
        counts: tuple[int, int, int],
        task: Task,
    ) -> Scalars:
        """Returns the unweighted terms of the loss, by name.

        Args:
            state: The state that is being trained.
            features: `[N, d]`, those of `batch` in training mode.
            taught: The teacher's features of all but the new images. None if there is no teacher.
            batch: The new images, then the stored ones, then the unlabeled ones.
            counts: How many are new, how many are stored, and how many precede the background.
            task: The task being learned.
        """
        new, stored, first = counts
        known, priors = new + stored, self.priors(new, stored, task)
        old = jnp.append(task.seen & ~task.current, self.background_weight > 0)
        outputs = self.outputs(state, features)
        adjusted, targets = outputs + priors, jnp.zeros_like(outputs[new:])
        labels, mask = batch.labels[:known], batch.mask
        terms = {"labeled_loss": losses.cross_entropy(adjusted[:known], labels, mask=mask[:known])}
        if taught is not None:
            targets = self.outputs(state.replace(**state.extras["teacher"]), taught)
            cosines = directions(features[new:]) * directions(taught)
            terms["logit_loss"] = losses.distillation(
                outputs[new:], targets, mask=mask[new:], class_mask=old
            )
            terms["feature_loss"] = masked_mean(1 - cosines.sum(1), mask[new:])
        if self.background_weight:
            guesses = jax.nn.softmax(jnp.where(old, targets[first - new :] + priors, MASKED))
            errors = optax.softmax_cross_entropy(adjusted[first:], guesses)
            terms["guess_loss"] = masked_mean(errors, mask[first:])
        return terms

    def weights(self) -> dict[str, float]:
        """Returns the weight of each of the `terms`."""
        return {
            "labeled_loss": 1.0,
            "guess_loss": self.background_weight,
            "logit_loss": self.regularizer_weight,
            "feature_loss": self.feature_weight,
        }

    def total(self, terms: Scalars) -> jax.Array:
        """Returns the sum of some `terms`, each times its weight."""
        return sum((self.weights()[name] * term for name, term in terms.items()), jnp.zeros(()))
