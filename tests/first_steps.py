"""What each method and backbone computes in a few steps, which ties stored results to their code.

    python -m tests.first_steps

That records the figures anew, and marks the stored results of whatever has changed as outdated.
"""

import dataclasses
import itertools
import sys

import flax.linen as nn
import jax
import numpy as np

from ocl_jax.methods import METHODS
from ocl_jax.models import layers
from ocl_jax.models.fast import FastNet
from ocl_jax.models.resnet import ResNet
from ocl_jax.training import loop
from tests.methods.cases import CASES
from tests.support import ROOT, STEPPING, Transparent, digits, initial, key, small, stages

FILE = ROOT / "results/first_steps.txt"
BACKBONES = {"resnet": ResNet(width=8, blocks=(1, 1)), "fast": FastNet(width=8)}


class Unbiased(nn.Module):
    """`Mlp` without its bias, whose gradient is mere rounding, which Adam would follow."""

    @nn.compact
    def __call__(self, images, mask, train):
        x = nn.Dense(48, use_bias=False)(images.reshape(len(images), -1))
        return nn.relu(layers.BatchNorm()(x[None, None], mask, train)[0, 0])


OURS = {
    name: dataclasses.replace(CASES[name], backbone=Unbiased(), **fields)
    for name, fields in {
        "openacl_plus-class_il": {},
        "openacl_free-class_il": {"all_layers": True},
        "cil_qud_plus": {"all_layers": True, "turned_batch_size": 9},
        "rcil_qud_plus": {},
    }.items()
}
ALL_METHODS = {k: v for k, v in (CASES | OURS).items() if k in OURS or f"{k}-class_il" not in OURS}
ALL_METHODS |= {
    name: small(cls, backbone=Transparent(), class_il=True)
    for name, cls in METHODS.items()
    if name not in STEPPING
}
# These are the rates of VR-MCL's word. At its authors', a step magnifies rounding up to tenfold.
ALL_METHODS["vr_mcl-class_il"] = dataclasses.replace(
    CASES["vr_mcl-class_il"], inner_rate=0.001, inner_rate_step=0.0025
)
NAMES = [*ALL_METHODS, *BACKBONES]


def of_method(method):
    """The losses of two tasks' first and last steps, and the spread of the scores after each."""
    state, figures = initial(method), []
    pixels = digits().test[0].take(np.arange(8)).pixels
    for data in stages(method)[:2]:
        state, _ = loop.begin_task(method, state, data, 0)
        # The steps between are left out, since they would magnify a processor's rounding.
        for start in (0, max(loop.count_steps(method, state, data) - 2, 0)):
            for chunk in itertools.islice(loop.train(method, state, data, 0, start, 1), 2):
                state, figures = chunk.state, [*figures, *chunk.scalars["loss"]]
        state = loop.end_task(method, state, data, 0)
        figures.append(np.std(jax.jit(method.predict)(state, pixels, data.task)[:, :2]))
    return figures


def of_backbone(backbone):
    """The length of each weight's gradient. The images have a flat half, where a pool has ties."""
    images = np.random.default_rng(0).random((4, 16, 16, 3), np.float32)
    images[:, :8], mask = 0.9, np.arange(4) < 3

    def loss(variables):
        features, _ = backbone.apply(variables, images, mask, True, mutable=["batch_stats"])
        return (features[:3] ** 3).sum()

    variables = jax.jit(backbone.init, static_argnums=3)(key(), images, mask, False)
    return list(map(np.linalg.norm, jax.tree.leaves(jax.jit(jax.grad(loss))(variables)["params"])))


def measured(name):
    return of_backbone(BACKBONES[name]) if name in BACKBONES else of_method(ALL_METHODS[name])


def recorded():
    rows = map(str.split, FILE.read_text().splitlines())
    return {name: list(map(float, figures)) for name, *figures in rows}


def agree(now, then):
    return len(now) == len(then) and np.allclose(now, then, rtol=2e-3, atol=1e-3)


def field_of(name):
    """The field and value that a result has if it depends on this case."""
    if name in BACKBONES:
        return "model.name", name
    if (method := ALL_METHODS[name]).add_on.name != "none":
        return "add_on.name", method.add_on.name
    return "method.name", next(word for word, cls in METHODS.items() if type(method) is cls)


def outdated_by(names, groups):
    """The stored results that depend on any of these cases."""
    fields = set(map(field_of, names))
    return [run for g in groups if fields & g.fields.items() for run in g.runs.values()]


def main():
    sys.path.append(str(ROOT / "results"))
    import figures
    import update

    then, now = recorded(), {name: measured(name) for name in NAMES}
    kept = {name: then[name] for name in now if name in then and agree(now[name], then[name])}
    changed, groups = [n for n in now if n in then and n not in kept], update.read(update.FOLDER)
    stored = {figures.digest(run.path) for group in groups for run in group.runs.values()}
    marked = {figures.digest(run.path) for run in outdated_by(changed, groups)}
    figures.OUTDATED.write_text("\n".join([*sorted(marked | figures.outdated() & stored), ""]))
    rows = ([name, *(f"{x:.6g}" for x in row)] for name, row in (now | kept).items())
    FILE.write_text("".join(" ".join(row) + "\n" for row in rows))
    update.main([])
    print(f"Changed: {', '.join(changed) or 'nothing'}. That outdates {len(marked)} results.")


if __name__ == "__main__":
    main()
