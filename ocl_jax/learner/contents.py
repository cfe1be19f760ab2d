"""What a model holds, for its owner to look through."""

import dataclasses
from collections.abc import Sequence

from ocl_jax.learner.classifier import suspects
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.model import Model


@dataclasses.dataclass(frozen=True)
class StoredImage:
    """A labeled image that a model keeps.

    Attributes:
        id: The digest of its original file. Its first eight letters are enough to name it.
        label: Its class.
        held_out: Whether accuracy is measured on it.
        update: The number of the update that brought it; None if release 0.1.0 stored it.
        source: The original's name with that of its folder; empty if release 0.1.0 stored it.
        path: The model's own copy, at the backbone's size.
    """

    id: str
    label: str
    held_out: bool
    update: int | None
    source: str
    path: str


@dataclasses.dataclass(frozen=True)
class Suspect:
    """A stored image whose label may be wrong.

    Attributes:
        image: The stored image.
        suggestion: The class that it is nearer to than to the rest of its own.
        margin: By how much, as a difference of cosines.
    """

    image: StoredImage
    suggestion: str
    margin: float


def stored_images(model: Model, folder: Folder) -> list[StoredImage]:
    """Returns a model's labeled images, in the order of its memory."""
    rows = model.examples[model.examples.labeled]
    columns = rows.key_list(), rows.labels, rows.held_out, rows.updates, rows.sources
    return [
        StoredImage(
            key.hex(),
            model.classes[n],
            bool(held),
            int(update) or None,
            source,
            str(folder.image(key)),
        )
        for key, n, held, update, source in zip(*columns, strict=True)
    ]


def suspect_labels(model: Model, folder: Folder) -> Sequence[Suspect]:
    """Returns the stored images whose labels may be wrong, the likeliest first."""
    rows, images = model.examples[model.examples.labeled], stored_images(model, folder)
    found = suspects.suspects(model.head.project(model.blend(rows.features)), rows.labels)
    return [Suspect(images[row], model.classes[label], margin) for row, label, margin in found]
