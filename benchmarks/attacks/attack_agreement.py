"""Our PGD-20 and APGD-CE beside those of the Adversarial Robustness Toolbox, on the same weights.

    pip install -e ".[benchmark]" && python -m benchmarks.attacks.attack_agreement WORKDIR

WORKDIR is a finished CIL-QUD or RCIL-QUD run. Its primary head and backbone are copied into
PyTorch, and both sides attack the same test images.
"""

import argparse
import dataclasses
from pathlib import Path

import numpy as np
import torch
from art.attacks.evasion import AutoProjectedGradientDescent, ProjectedGradientDescent
from art.estimators.classification import PyTorchClassifier
from torch.nn import functional

from ocl_jax.cli.process import prepare
from ocl_jax.data import ImageSet
from ocl_jax.evaluation import robustness
from ocl_jax.training import reopening, rescoring


def tensor(array: object) -> torch.Tensor:
    """A copy of a JAX or NumPy array."""
    return torch.from_numpy(np.array(array))


class Twin(torch.nn.Module):
    """A state's backbone and primary head in inference mode, for `[N, 3, H, W]` images."""

    def __init__(self, state: object, strided_stem: bool, classes: int) -> None:
        super().__init__()
        self.weights, self.statistics = state.params["backbone"], state.batch_stats
        self.stem_stride = 1 + strided_stem
        head = state.params["head"]["primary"]
        self.kernel, self.bias = (tensor(head[name])[..., :classes] for name in ("kernel", "bias"))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """The logits."""
        x = _layer(x, self.weights, self.statistics, "stem", "stem_norm", self.stem_stride).relu()
        for name in sorted(name for name in self.weights if name.startswith("stage")):
            block = self.weights[name], self.statistics[name]
            stride = 2 if "shortcut" in block[0] else 1
            y = _layer(
                _layer(x, *block, "conv1", "norm1", stride).relu(), *block, "conv2", "norm2", 1
            )
            x = (
                y + (_layer(x, *block, "shortcut", "shortcut_norm", 2) if stride > 1 else x)
            ).relu()
        return x.mean((2, 3)) @ self.kernel + self.bias


def _layer(
    x: torch.Tensor, weights: dict, statistics: dict, conv: str, norm: str, stride: int
) -> torch.Tensor:
    kernel = tensor(weights[conv]["kernel"]).permute(3, 2, 0, 1)
    x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
    values = *(statistics[norm][k] for k in ("mean", "var")), weights[norm]["scale"]
    return functional.batch_norm(x, *map(tensor, (*values, weights[norm]["bias"])))


def main() -> None:
    """Prints both sides' accuracies, and fails if they are over a point apart."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--images", type=int, default=500)
    arguments = parser.parse_args()
    prepare()
    settings = {"attacks": "pgd,apgd_ce", "steps": 20, "apgd_steps": 100, "restarts": 1}
    settings["images"] = arguments.images
    blueprint, state = reopening.with_data(arguments.workdir)
    options = dataclasses.replace(blueprint.spec.attack, **settings)
    scores = rescoring.rescore(arguments.workdir, settings, readouts=["primary"])
    counts, epsilon = scores["images"], options.epsilon
    ours = {k: np.average(v, weights=counts) for k, v in scores["task_accuracy"]["primary"].items()}

    images = ImageSet.join(robustness.samples(blueprint.scenario, options))
    batch = images.take(np.arange(len(images)))
    pixels, labels = batch.pixels.transpose(0, 3, 1, 2), batch.labels
    classes = int(blueprint.scenario.tasks[-1].task.seen.sum())
    twin = Twin(state, blueprint.spec.stored()["model"]["strided_stem"], classes)
    loss = torch.nn.CrossEntropyLoss()
    model = PyTorchClassifier(twin, loss, pixels.shape[1:], classes, clip_values=(0.0, 1.0))
    shared = {"eps": epsilon, "batch_size": 50, "verbose": False}
    outside = {
        "pgd": ProjectedGradientDescent(
            model, eps_step=epsilon / 4, max_iter=20, num_random_init=1, **shared
        ),
        "apgd_ce": AutoProjectedGradientDescent(
            model, eps_step=2 * epsilon, nb_random_init=1, loss_type="cross_entropy", **shared
        ),
    }
    np.random.seed(0)
    right = model.predict(pixels).argmax(1) == labels
    theirs = {"clean": 100 * right.mean()}
    for name, attack in outside.items():
        found = attack.generate(pixels[right], np.eye(classes)[labels[right]])
        theirs[name] = 100 * (model.predict(found).argmax(1) == labels[right]).sum() / len(labels)

    print(f"{scores['run']}\n{len(labels)} images, epsilon {255 * epsilon:.4g}/255\n")
    print(f"{'':8}{'ours':>7}{'ART':>7}")
    for name, accuracy in theirs.items():
        print(f"{name:8}{ours[name]:7.1f}{accuracy:7.1f}")
    if max(abs(ours[name] - accuracy) for name, accuracy in theirs.items()) > 1 + 1e-6:
        raise SystemExit("The two are more than a point apart.")


if __name__ == "__main__":
    main()
