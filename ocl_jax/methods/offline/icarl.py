"""iCaRL (Rebuffi et al., 2017).

Update: LwF-MCMB's. Exemplars are chosen by herding, and an image gets the class whose exemplars'
mean unit feature is nearest. The readout `primary` is the paper's "hybrid 1", the largest output.

To match CIL-QUD's memory, each class keeps a fixed number of exemplars; `fixed_total` shares the
memory as the original does. The backbone is that of the other methods, with its last ReLU.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax._arrays import cosine, unit
from ocl_jax.data.tasks import ImageSet, Task, TaskData
from ocl_jax.methods.base import Method
from ocl_jax.methods.herding import herding
from ocl_jax.methods.inference import features_of, map_images
from ocl_jax.methods.offline.lwf_mc import LwFMCMB
from ocl_jax.methods.readout import Readout
from ocl_jax.methods.readouts import ClassMeans
from ocl_jax.methods.state import State

# Leaves the nearest mean as it is, and gives a softmax of the scores a useful range.
_SCORE_SCALE = 10.0


class _ExemplarMeans(ClassMeans):
    def scores(self, method: Method, state: State, features: jax.Array, task: Task) -> jax.Array:
        return _SCORE_SCALE * cosine(features, state.extras["means"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class ICaRL(LwFMCMB):
    """iCaRL, offline."""

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state, with a place for the class means."""
        state = super().init(key, image_shape)
        return state.keeping(means=jnp.zeros_like(state.params["head"]["kernel"].T))

    @property
    def main_readout(self) -> str:
        """The name of the nearest-class-mean readout, by which iCaRL predicts."""
        return "class_means"

    def own_readouts(self) -> Sequence[Readout]:
        """Lists the nearest mean of the exemplars, and the head."""
        return _ExemplarMeans(), Readout()

    def priorities(self, key: jax.Array, state: State, data: TaskData) -> np.ndarray:
        """Returns priorities `[N]` that rank each class's labeled images by herding."""
        features = np.asarray(unit(jnp.asarray(features_of(self, state, data.labeled))))
        ranks = np.zeros(len(features))
        for label in np.flatnonzero(data.task.current):
            own = np.flatnonzero(data.labeled.labels == label)
            herd = own[herding(features[own], self._share(data.task.seen))]
            ranks[herd] = np.arange(len(herd), 0, -1)
        return ranks

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Stores exemplars, and computes every class's mean with the new network."""
        state = super().end_task(key, state, data)
        return self._with_means(state, self.exemplars(state, data, data.task.seen))

    def picking_scores(self, state: State, data: TaskData, images: ImageSet) -> np.ndarray:
        """Returns the nearest-class-mean scores `[N, C]` by which an epoch is judged.

        A new class's mean is that of all its images, which herding approaches.
        """
        state = self._with_means(state, self.training_images(state, data))
        return map_images(lambda x: self.predict(state, x, data.task), images, self.backbone)

    def _with_means(self, state: State, exemplars: ImageSet) -> State:
        def directions(pixels: jax.Array) -> jax.Array:
            views = [pixels, pixels[:, :, ::-1]] if self.flip else [pixels]
            return jnp.stack([unit(self.embed(state, view)) for view in views]).sum(0)

        sums = np.zeros(state.extras["means"].shape, np.float32)
        np.add.at(sums, exemplars.labels, map_images(directions, exemplars, self.backbone))
        return state.keeping(means=unit(jnp.asarray(sums)))
