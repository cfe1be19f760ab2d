"""The public face of a model folder."""

import functools
import os
from collections.abc import Iterator

from ocl_jax._files import path_of
from ocl_jax.errors import UserError, reporting_os_errors
from ocl_jax.learner import discover
from ocl_jax.learner.discover import Discovery
from ocl_jax.learner.inputs import listing
from ocl_jax.learner.inputs.listing import Place, Places
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.model import Model, Prediction
from ocl_jax.learner.updating import update
from ocl_jax.learner.updating.report import UpdateReport
from ocl_jax.learner.writing import destinations, export, review


class Learner:
    """A classifier that lives in a folder. Each call reads the folder as it is then.

    Every method raises `UserError` for a problem with its files or arguments.
    """

    def __init__(self, folder: Place) -> None:
        if not os.fspath(folder) or "://" in os.fspath(folder):
            raise UserError(f"the model folder must be a local or mounted path, not {folder!r}")
        self._folder = Folder(path_of(folder))
        self._loaded: tuple[object, Model] | None = None

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of their arrival. None ever moves."""
        with reporting_os_errors(self._folder.path):
            history = self._folder.history()
        return tuple(history[-1]["classes"]) if history else ()

    def update(
        self,
        labeled: Places = (),
        unlabeled: Places = (),
        *,
        backbone: str = "",
        image_size: int = 0,
        finetune_epochs: int = 0,
        false_alarm_rate: float | None = None,
    ) -> UpdateReport:
        """Learns from new images, and makes the model if there is none.

        Args:
            labeled: Folders with a folder for each class, CSV files with the columns `path` and
                `label`, or the `to_label.csv` of a review.
            unlabeled: Folders or image files.
            backbone: For a new model, a name or a folder for `load_pretrained`. By default
                `facebook/dinov2-small`.
            image_size: For a new model, the side that images are stretched to; 0 for the one that
                the backbone was trained at.
            finetune_epochs: Above 0, also trains the backbone on the replay images.
            false_alarm_rate: The share of known classes' images that may be flagged as unknown.
                By default the last update's, and at first 0.05.
        """
        sources = listing.existing(labeled), listing.existing(unlabeled)
        request = update.Request(
            *sources, os.fspath(backbone), image_size, finetune_epochs, false_alarm_rate
        )
        with reporting_os_errors(self._folder.path):
            return update.update(self._folder, request)

    def rollback(self) -> int:
        """Undoes the last update for good, and returns the number of the one before it.

        After a rollback that was killed, it finishes that one and undoes no more.
        """
        with reporting_os_errors(self._folder.path):
            return self._folder.roll_back(functools.partial(Model.load, self._folder))

    def predict(self, images: Places) -> Iterator[Prediction]:
        """Streams a prediction for each named file, and for each image below each named folder."""
        places = listing.existing(images)
        return self._classifier().predict(listing.images(places, self._folder.path))

    def discover(self, images: Places, out: Place | None = None) -> Discovery:
        """Finds groups that are like no class. With `out`, also writes their review there."""
        places, model = listing.existing(images), self._model()
        target = None if out is None else path_of(out)
        with reporting_os_errors(target or self._folder.path):
            if target:
                destinations.require_outside(target, self._folder.path, *places)
                review.check_place(target)
            found = discover.discover(model, listing.images(places, self._folder.path))
            if not found.images:
                raise UserError("none of the images can be read")
            if target:
                review.save(found, model, self._folder, target)
        return found

    def export(self, out: Place) -> None:
        """Writes a folder that serves `predict`'s answers with only JAX and Pillow."""
        model, target = self._classifier(), path_of(out)
        with reporting_os_errors(target):
            destinations.require_outside(target, self._folder.path)
            export.save(model, target)

    def _model(self) -> Model:
        with reporting_os_errors(self._folder.path):
            history = self._folder.updates()
            if not self._loaded or self._loaded[0] != history[-1]:
                self._loaded = history[-1], Model.latest(self._folder, history)
        return self._loaded[1]

    def _classifier(self) -> Model:
        model = self._model()
        if not model.classes:
            raise UserError(f"{self._folder.path} has no class yet; update it with labeled images")
        return model
