"""Moving means from sums that are gathered as the batches pass, so that no image is read twice.

Sums need features that hold still. So a task's classes are measured with the teacher, the network
that the previous task ended with, and the drift from the teacher before it, `measuring`, to that
one. The means thus lag one task behind the network that is being trained.
"""

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax._arrays import exact_product, join, zero_masked_rows
from ocl_jax.data.tasks import Batch
from ocl_jax.methods.base import Method
from ocl_jax.methods.moving_means import MovingMeans, directions, gaussians_of
from ocl_jax.methods.state import Batches, State, network


def init(state: State) -> State:
    """Returns a state that has Gaussians with empty sums, and a place for the older network."""
    classes, width = state.extras["gaussians"]["means"].shape
    shapes = {"pairs": (2 * width + 1,) * 2, "classes": (classes, width + 1), "own": (width,) * 2}
    sums = {name: jnp.zeros(shape) for name, shape in shapes.items()}
    return state.keeping(sums=sums, measuring=network(state))


def measuring(state: State) -> State:
    """Returns the state with the network whose features the means describe."""
    return state.replace(**state.extras["measuring"])


def gathered(method: Method, state: State, batches: Batches, axis_name: str | None) -> State:
    """Returns the state with these batches, from all devices of `axis_name`, added to its sums."""
    labeled, sums = batches["labeled"], state.extras["sums"]
    batch = Batch.join([labeled, *([batches["unlabeled"]] if "unlabeled" in batches else [])])
    before, after = (
        directions(method.embed(state.replace(**state.extras[name]), batch.pixels))
        for name in ("measuring", "teacher")
    )
    rows = zero_masked_rows(join([before, jnp.ones((len(before), 1)), after], 1), batch.mask)
    own = rows[: len(labeled.mask), before.shape[1] :]
    added = {
        "pairs": exact_product(rows.T, rows),
        "classes": exact_product(jax.nn.one_hot(labeled.labels, method.num_classes).T, own),
        "own": exact_product(own[:, 1:].T, own[:, 1:]),
    }
    added = added if axis_name is None else jax.lax.psum(added, axis_name)
    return state.keeping(sums=jax.tree.map(jnp.add, sums, added))


def finished(means: MovingMeans, state: State) -> State:
    """Returns the state with a task's sums turned into Gaussians, and then emptied."""
    sums = {name: np.asarray(x, float) for name, x in state.extras["sums"].items()}
    fitted = gaussians_of(state)
    if fitted.means.any():
        fitted = fitted.moved_by(sums["pairs"], means.drift_ridge)
    fitted = fitted.with_sums(sums["classes"][:, 0], sums["classes"][:, 1:], sums["own"])
    empty = jax.tree.map(jnp.zeros_like, state.extras["sums"])
    return means.holding(state, fitted).keeping(sums=empty, measuring=state.extras["teacher"])
