"""A t-SNE map of a finished run's test features and proxies, from its checkpoint."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import sklearn.manifold
from matplotlib.figure import Figure

from ocl_jax._text import printable
from ocl_jax.data.scenarios.scenario import evaluated, never_learned
from ocl_jax.data.tasks import ImageSet
from ocl_jax.errors import UserError
from ocl_jax.experiments import plots
from ocl_jax.experiments.tables import Section
from ocl_jax.methods.inference import features_of
from ocl_jax.training import reopening

_IMAGES = 1500
_NAMED_CLASSES = 10
_log = logging.getLogger(__name__)


def figures(section: Section, paths: Mapping[str, str]) -> Iterator[tuple[str, Figure]]:
    """Maps the first seed of each line that has proxies. `paths` says where data has moved to."""
    for line in section.lines:
        if line.runs and "method.num_proxies" in line.fields:
            figure, axes = plots.canvas(section, line)
            folder = next(iter(line.runs.values())).path.parent
            try:
                draw(axes, folder, paths.get(line.fields["data.name"], ""))
            except UserError as error:
                _log.warning("No feature map of %s", printable(f"{line.name}: {error}"))
            else:
                yield plots.of_line("map", section, line), figure


def draw(axes: Any, workdir: Path, data_path: str = "") -> None:
    """Draws a run's test images, seen classes in colour and novel ones in grey, and its proxies."""
    blueprint, state = reopening.with_data(workdir, data_path)
    scenario = blueprint.scenario
    images = ImageSet.join([*evaluated(scenario), never_learned(scenario)])
    images = images.select(np.random.default_rng(0).permutation(len(images))[:_IMAGES])
    features = features_of(blueprint.method, state, images)
    rows = np.flatnonzero(state.extras["active"])
    points, proxies = _project(features, np.asarray(state.params["head"])[rows])

    classes = int(scenario.tasks[-1].task.seen.sum())
    known, assigned = (images.labels >= 0) & (images.labels < classes), rows < classes
    palette = matplotlib.colormaps["tab20"].colors  # type: ignore[attr-defined]
    colors = np.array([*palette[:14:2], *palette[16::2], *palette[1:14:2], *palette[17::2]])
    dots = {"s": 5, "linewidths": 0}
    axes.scatter(*points[~known].T, color="0.7", label="Images of novel classes", **dots)
    for label in range(classes):
        name = f" {printable(scenario.class_names[label])}" if classes <= _NAMED_CLASSES else None
        name = name or ("Images of seen classes, by class" if label == 0 else None)
        color = colors[label % len(colors)]
        axes.scatter(*points[images.labels == label].T, color=color, label=name, **dots)
    marks = {"edgecolors": "black", "linewidths": 0.6}
    own = colors[rows[assigned] % len(colors)]
    axes.scatter(
        *proxies[assigned].T, 70, own, marker="*", label="Proxies of seen classes", **marks
    )
    axes.scatter(*proxies[~assigned].T, 28, "white", marker="^", label="Novel proxies", **marks)
    axes.set(xticks=[], yticks=[], xlabel="t-SNE of cosine distances")
    plots.legend(axes)


def _project(features: np.ndarray, proxies: np.ndarray) -> list[np.ndarray]:
    """Returns the 2-D places of features and proxies, by t-SNE of the features alone.

    A proxy is placed amid the images nearest to it, since t-SNE would set all proxies apart.
    """
    features, proxies = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (features, proxies))
    perplexity = min(30, len(features) / 4)
    points = sklearn.manifold.TSNE(perplexity=perplexity, random_state=0).fit_transform(features)
    nearest = np.argsort(-proxies @ features.T, axis=1)[:, :9]
    return [points, np.median(points[nearest], axis=1)]
