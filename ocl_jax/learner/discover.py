"""Finds the groups of a pile that look like no known class, and what else is worth a label."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from ocl_jax.learner import contents
from ocl_jax.learner.classifier import candidates, clusters
from ocl_jax.learner.classifier.arrays import unit
from ocl_jax.learner.classifier.candidates import Candidate
from ocl_jax.learner.classifier.grouping import Grouping, group
from ocl_jax.learner.contents import Suspect
from ocl_jax.learner.features import Embedded
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.model import Model
from ocl_jax.learner.updating import intake

MOST_IMAGES = 20_000
MOST_SINGLES = 20

_SHARPNESS = 60.0  # Twice the head's, which would blur small groups of look-alikes.
_MANY_FLAGGED = 3  # Times the false-alarm rate.


@dataclasses.dataclass(frozen=True)
class Group:
    """Images that resemble each other, and no known class.

    Attributes:
        paths: Its files, the most typical first.
        similarities: Each one's cosine to the mean of the others.
        coherence: The mean of `similarities`.
        novelty: 1 less the cosine of its mean to the nearest class's proxy.
        nearest_class: The known class that is nearest, or empty if the model has none.
    """

    paths: Sequence[str]
    similarities: Sequence[float]
    coherence: float
    novelty: float
    nearest_class: str


@dataclasses.dataclass(frozen=True)
class Discovery:
    """The candidates for new classes that `Learner.discover` found among unlabeled images.

    Attributes:
        groups: The most promising first, by `sqrt(size) * coherence * novelty`. Empty if none
            stands apart.
        images: How many files were read.
        skipped: The reason for each file that could not be read.
        flagged: The files that the model flags as unknown and that are in no group, the strangest
            first.
        many_flagged: Whether it flags far more of the pile than its false-alarm rate explains.
        worth_labeling: A few files in no group that the model is least sure of, unlike each other.
        suspects: The model's stored images whose labels may be wrong, the likeliest first.
    """

    groups: Sequence[Group]
    images: int
    skipped: Mapping[str, str]
    flagged: Sequence[str] = ()
    many_flagged: bool = False
    worth_labeling: Sequence[str] = ()
    suspects: Sequence[Suspect] = ()


def discover(
    model: Model, folder: Folder, paths: Iterable[str], fineness: float, false_alarm_rate: float
) -> Discovery:
    """Groups a pile's images that are not labeled yet."""
    skipped: dict[str, str] = {}
    labeled = model.examples[model.examples.labeled]
    pile, read, flagged = _read(model, intake.readable(model.embedder, paths, skipped))
    discovery = Discovery([], read, skipped, suspects=contents.suspect_labels(model, folder))
    if not pile:
        return discovery
    names, features = [image.path for image in pile], np.array([image.features for image in pile])
    classes, both = len(model.classes), (model.blend(labeled.features), model.blend(features))
    least = min(_MANY_FLAGGED * false_alarm_rate, 0.75) * read
    many = len(flagged) >= least and min(len(flagged), len(pile)) >= clusters.SMALLEST_GROUP
    # A pile with next to nothing else may be cut too fine, so it gets a second, coarser try.
    for finer in (fineness, fineness / 2)[: 1 + many]:
        grouping = group(both[0], labeled.labels, both[1], classes, finer, _SHARPNESS)
        if found := _new_classes(grouping, labeled.labels, classes, many or not len(labeled)):
            break
    groups = [_described(one, names, model) for one in found]
    groups.sort(key=lambda g: -(len(g.paths) ** 0.5) * g.coherence * g.novelty)
    discovery = dataclasses.replace(discovery, groups=groups)
    if not len(labeled):
        return discovery

    alone = np.setdiff1d(np.arange(len(pile)), [row for c in found for row in c.rows])
    answers, points = model.answers(features[alone]), grouping.points[len(labeled) :][alone]
    grouped = {pile[row].key for one in found for row in one.rows}
    return dataclasses.replace(
        discovery,
        flagged=list({key: path for _, key, path in flagged if key not in grouped}.values()),
        many_flagged=many,
        worth_labeling=[names[alone[i]] for i in _varied(points, 1 - answers.scores[:, 0])],
    )


def _read(
    model: Model, blocks: Iterable[list[Embedded]]
) -> tuple[list[Embedded], int, list[tuple[float, bytes, str]]]:
    """Reads a pile of any size in bounded memory.

    Returns:
        Its distinct images that have no label, thinned to `MOST_IMAGES`; how many files were read;
        and the novelty, key and path of each that the model flags, the strangest first.
    """
    known = set(model.examples[model.examples.labeled].key_list())
    read, flagged, pile = 0, [], dict[bytes, Embedded]()
    for block in blocks:
        read, fresh = read + len(block), [image for image in block if image.key not in known]
        if known:
            answers = model.answers(np.array([image.features for image in fresh]))
            rows = np.flatnonzero(answers.unknown)
            flagged += [(answers.novelty[i], fresh[i].key, fresh[i].path) for i in rows]
        pile |= {image.key: image for image in fresh}
        if len(pile) >= 2 * MOST_IMAGES:
            pile = _thinned(model, pile)
    return list(_thinned(model, pile).values()), read, sorted(flagged, reverse=True)


def _thinned(model: Model, pile: dict[bytes, Embedded]) -> dict[bytes, Embedded]:
    """Returns at most `MOST_IMAGES` of a pile, by key, so that the files' order does not matter."""
    if not (keys := sorted(pile)):
        return {}
    features = model.blend(np.array([pile[key].features for key in keys]))
    rows = clusters.thinned(unit(features), MOST_IMAGES)
    return {keys[row]: pile[keys[row]] for row in rows}


def _new_classes(
    grouping: Grouping, labels: np.ndarray, classes: int, are_expected: bool
) -> list[Candidate]:
    """Returns the cores of the groups that have evidence enough to be new classes."""
    found = list(candidates.candidates(grouping, labels, classes))
    if not (are_expected or candidates.any_convinces(found)):
        return []
    pile, proxies = grouping.points[len(labels) :], grouping.proxies[:classes]
    cores = (candidates.core(c, pile, proxies) for c in found if c.evidence > candidates.WEAK)
    return [core for core in cores if len(core.rows) >= clusters.SMALLEST_GROUP]


def _described(found: Candidate, paths: Sequence[str], model: Model) -> Group:
    has_class = model.class_sizes.any()
    return Group(
        [paths[row] for row in found.rows],
        found.similarities.tolist(),
        float(found.similarities.mean()),
        1 - float(found.cosines.max()) if has_class else 1.0,
        model.classes[found.cosines.argmax()] if has_class else "",
    )


def _varied(points: np.ndarray, doubts: np.ndarray) -> Iterator[int]:
    """Yields the rows with the most doubt. Each pick lowers the doubt of the rows like it."""
    left = doubts * (doubts > 0.5)
    for _ in range(MOST_SINGLES):
        if not left.any():
            return
        yield (pick := int(left.argmax()))
        left = left * (1 - (points @ points[pick]).clip(0, 1))
        left[pick] = 0
