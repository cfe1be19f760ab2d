"""Checks that the PyTorch twin computes our losses and gradients. Exits with 1 if it does not.

    pip install -e ".[benchmark]" && python -m benchmarks.training.twin_agreement

Both get the same narrow network and the same views. The weights are float64: in float32, rounding
puts a few units on the other side of a ReLU, which changes their gradient outright.
"""

import sys
from unittest import mock

import jax
import numpy as np
import torch

from benchmarks.training import twin
from benchmarks.training.speed_cases import images
from benchmarks.training.twin.network import Backend, from_flax
from ocl_jax import methods
from ocl_jax.data import Batch, Task
from ocl_jax.methods.offline.base import OfflineMethod
from ocl_jax.models import ResNet, fast

_SIZES = {"num_classes": 10, "num_tasks": 5, "backbone": ResNet(4)}
_TOLERANCE = 1e-4


def tensor(x: object) -> torch.Tensor:
    """A float64 copy; images get PyTorch's order of axes."""
    copy = torch.tensor(np.asarray(x, np.float64))
    return copy.permute(0, 3, 1, 2) if copy.ndim == 4 else copy


def untrained(method: methods.Method) -> methods.State:
    """Random float64 weights, which any teacher shares."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: method.init(jax.random.key(0), (32, 32, 3)))
    state = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)
    params = jax.tree.map(lambda x: rng.normal(size=x.shape) / 3, state.params)
    stats = jax.tree.map_with_path(lambda p, x: x * float(p[-1].key == "var"), state.batch_stats)
    teacher = {"teacher": {"params": params, "batch_stats": stats}}
    return state.replace(params=params, batch_stats=stats, extras=state.extras | teacher)


def openacl() -> tuple[object, torch.Tensor, dict, float]:
    """The twin, its loss, and our gradients and loss."""
    labeled, replayed, unlabeled = images(30, range(4)).batches(10)

    class Observed(methods.OpenACL):
        """Replays a given batch, and keeps the views that it drew."""

        def replay(self, key: jax.Array, state: methods.State, task: Task) -> Batch:
            return replayed

        def forward(self, state: methods.State, pixels: jax.Array, mask: jax.Array) -> tuple:
            return super().forward(state.replace(extras=state.extras | {"x": pixels}), pixels, mask)

    method = Observed(**_SIZES)
    state, model = untrained(method), twin.online.OpenACL(method, Backend())
    grads, after, loss = gradient(method, state, {"labeled": labeled, "unlabeled": unlabeled})
    model.network.double().load_state_dict(from_flax(state.params["backbone"]), strict=False)
    model.head.double().load_state_dict({"weight": tensor(state.params["head"])})
    labels = torch.tensor(np.concatenate([labeled.labels, replayed.labels])).long()
    return model, model.loss(tensor(after.extras["x"]), labels, 10), grads, loss


def openacl_plus() -> tuple[object, torch.Tensor, dict, float]:
    """The same in the first task. On both sides a view is its image, dimmed by its row's place."""
    labeled, replayed, unlabeled = images(30, range(2)).batches(10)

    class Replaying(methods.OpenACLPlus):
        """Replays a given batch."""

        def replay(self, key: jax.Array, state: methods.State, task: Task) -> Batch:
            return replayed

    def dimming(count: int) -> np.ndarray:
        return np.linspace(0.5, 1, count)[:, None, None, None]

    method, batches = Replaying(**_SIZES), {"labeled": labeled, "unlabeled": unlabeled}
    state, model = untrained(method), twin.plus.OpenACLPlus(method, Backend())
    with mock.patch("ocl_jax.augment.random_view", lambda key, x, **_: x * dimming(len(x))):
        grads, _, loss = gradient(method, state, batches, task=0)
    head = {name: tensor(x).T for name, x in state.params["head"].items()}
    model.network.double().load_state_dict(from_flax(state.params["backbone"]), strict=False)
    model.head.double().load_state_dict({"weight": head["proxies"]})
    layers = {"0.weight": head["hidden"], "3.weight": head["projection"]}
    model.projection.double().load_state_dict(layers)
    labels = torch.tensor(np.concatenate([labeled.labels, replayed.labels])).long()
    first, second, third = (tensor(batch.pixels) for batch in (labeled, replayed, unlabeled))
    with mock.patch(
        "benchmarks.training.twin.plus.views", lambda x, *_: x * torch.tensor(dimming(len(x)))
    ):
        return model, model.step_loss(first, second, labels, third), grads, loss


def fast_backbone() -> tuple[object, torch.Tensor, dict, float]:
    """The same for a linear head on the fast backbone, without views."""
    (batch,), backbone = images(10, range(10)).batches(10), fast.FastNet(8)

    class InFloat64(OfflineMethod):
        """This backbone keeps the type of its pixels."""

        def forward(self, state: methods.State, pixels: jax.Array, mask: jax.Array) -> tuple:
            return super().forward(state, pixels.astype(np.float64), mask)

    method = InFloat64(**_SIZES | {"backbone": backbone}, crop_padding=0, flip=False)
    state, model = untrained(method), twin.plus.Fast(method, Backend())
    grads, _, loss = gradient(method, state, {"labeled": batch}, task=4)
    filters = fast._BASIS / np.sqrt(fast._VARIANCES + backbone.noise)
    whitening = torch.tensor(np.hstack([filters, -filters]).reshape(2, 2, 3, -1))
    weights = from_flax(state.params["backbone"]) | {"whitening": whitening.permute(3, 2, 0, 1)}
    model.network.double().load_state_dict(weights, strict=False)
    kernel, bias = (tensor(state.params["head"][name]) for name in ("kernel", "bias"))
    logits = model.network(tensor(batch.pixels)) @ kernel + bias
    labels = torch.tensor(batch.labels).long()
    return model, torch.nn.functional.cross_entropy(logits, labels), grads, loss


def rcil_qud() -> tuple[object, torch.Tensor, dict, float]:
    """The same without views or perturbations, which the two would draw differently."""
    batches = list(images(12, range(4)).batches(4))
    method = methods.RCILQUD(**_SIZES, crop_padding=0, flip=False, epsilon=0.0, attack_steps=1)
    state, model = untrained(method), twin.offline.RCILQUD(method, Backend())
    named = dict(zip(("balanced", "random", "distilled"), batches, strict=True))
    grads, _, loss = gradient(method, state, named)
    model.network.double().load_state_dict(from_flax(state.params["backbone"]), strict=False)
    for head, name in zip(model.heads.double(), method.heads, strict=True):
        layer = {k: tensor(v)[..., :4] for k, v in state.params["head"][name].items()}
        head.load_state_dict({"weight": layer["kernel"].T, "bias": layer["bias"]})
    model.freeze_teacher()
    labels = torch.tensor(np.concatenate([batch.labels for batch in batches[:2]])).long()
    pixels = tensor(np.concatenate([batch.pixels for batch in batches]))
    return model, model.loss(pixels, labels), grads, loss


def gradient(method: methods.Method, state: methods.State, batches: dict, task: int = 1) -> tuple:
    """Our backbone's gradients, the state after the pass, and the loss."""
    with jax.enable_x64(True):
        grads, after, scalars = jax.jit(method.gradient, static_argnums=0)(
            method.loss, jax.random.key(0), state, batches, Task.at(task, np.arange(10) // 2)
        )
        return from_flax(grads["backbone"]), after, float(scalars["loss"])


def main() -> int:
    """Prints the relative differences in the loss, and in the worst tensor's gradient."""
    jax.config.update("jax_platforms", "cpu")
    worst = 0.0
    for case in (fast_backbone, openacl_plus, openacl, rcil_qud):
        model, their_loss, grads, loss = case()
        their_loss.backward()
        errors = [
            (grads[k] - p.grad).norm() / p.grad.norm() for k, p in model.network.named_parameters()
        ]
        differences = abs(loss / their_loss.item() - 1), float(max(errors))
        print(f"{case.__name__}: loss {differences[0]:.1e}, gradient {differences[1]:.1e}")
        worst = np.max([worst, *differences])
    return int(not worst < _TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
