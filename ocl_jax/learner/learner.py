"""The public face of a model folder."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from ocl_jax._files import path_of
from ocl_jax.errors import UserError, reporting_os_errors
from ocl_jax.learner import contents, discover, evaluation, listing
from ocl_jax.learner.contents import StoredImage, Suspect
from ocl_jax.learner.discover import Discovery
from ocl_jax.learner.evaluation import Evaluation
from ocl_jax.learner.listing import Place, Places
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.ledger import Correction, Ledger
from ocl_jax.learner.storage.model import Model, Prediction
from ocl_jax.learner.updating import edits, update
from ocl_jax.learner.updating.report import UpdateReport
from ocl_jax.learner.writing import destinations, evaluation_files, export, review


class Learner:
    """An image classifier that is stored in a model folder, which each call reads anew.

    Every method raises `UserError` for a problem with its files or arguments.
    """

    def __init__(self, folder: Place) -> None:
        if not os.fspath(folder) or "://" in os.fspath(folder):
            raise UserError(f"the model folder must be a local or mounted path, not {folder!r}")
        self._folder = Folder(path_of(folder))
        self._loaded: tuple[object, Model] | None = None

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names in order of arrival. `update` never renumbers them."""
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
        calibrate: Places = (),
        **layout: str,
    ) -> UpdateReport:
        """Learns from new images, and creates the model if the folder has none.

        Args:
            labeled: Folders with a folder for each class, CSV files with the columns `path` and
                `label`, or a review's folder or table. The model's `corrections` apply to them.
            unlabeled: Folders or image files.
            backbone: For a new model, a name or a folder for `load_pretrained`. By default
                `facebook/dinov2-small`.
            image_size: For a new model, the side that images are stretched to; 0 for the one that
                the backbone was trained at.
            finetune_epochs: Above 0, trains low-rank adapters on the replay images. The backbone
                takes them only if more held-out images are then right.
            false_alarm_rate: The share of known classes' images that may be flagged as unknown.
                By default the last update's, and at first 0.05.
            calibrate: Labeled test images, on which this and later updates set that rate. They are
                not learned from.
            **layout: The options of `load_dataset` for files that could be read in several ways,
                such as `label_column` and `ignore`. A refusal names the one that it needs.
        """
        request = update.Request(
            listing.existing(labeled),
            listing.existing(unlabeled),
            os.fspath(backbone),
            image_size,
            finetune_epochs,
            false_alarm_rate,
            listing.existing(calibrate),
            listing.Flags(**layout),
        )
        with reporting_os_errors(self._folder.path):
            return update.update(self._folder, request)

    def rollback(self) -> int:
        """Undoes the last update for good, and returns the number of the one before it.

        After a rollback that was killed, it finishes that one and undoes no more.
        """
        with reporting_os_errors(self._folder.path):
            return self._folder.roll_back(functools.partial(Model.load, self._folder))

    def counts(self) -> dict[str, int]:
        """Returns the number of stored labeled images of each class that has any."""
        model = self._model()
        return {
            n: int(size) for n, size in zip(model.classes, model.class_sizes, strict=True) if size
        }

    def images(self, classes: str | Iterable[str] = ()) -> list[StoredImage]:
        """Lists the stored labeled images of these classes, or of all classes."""
        model = self._model()
        wanted = {model.classes[edits.number_of(model, name)] for name in _several(classes)}
        images = contents.stored_images(model, self._folder)
        return [image for image in images if image.label in wanted or not wanted]

    def suspects(self) -> Sequence[Suspect]:
        """Lists the stored images whose labels may be wrong, the likeliest first."""
        return contents.suspect_labels(self._model(), self._folder)

    def rename(self, old: str, new: str) -> int:
        """Renames the class `old` to `new`, and returns the number of the update that does so."""
        return self._edit(edits.rename, old, new).number

    def merge(self, classes: str | Iterable[str], into: str) -> UpdateReport:
        """Merges these classes into the class `into`, which may be a new name."""
        return self._edit(edits.merge, _several(classes), into)

    def remove(self, classes: str | Iterable[str] = (), images: Places = ()) -> UpdateReport:
        """Removes classes with their labeled images, and single images, until a rollback.

        Args:
            classes: Names.
            images: Each an `id`, a `source` or a `path` of a `StoredImage`, or an original file.
        """
        return self._edit(edits.remove, _several(classes), _several(images))

    def erase(self, images: Places) -> UpdateReport:
        """Removes images for good, with their cached features. No rollback can pass this update."""
        return self._edit(edits.erase, _several(images))

    def corrections(self) -> list[Correction]:
        """Lists the changes to classes and labels that updates apply to what they are given."""
        with reporting_os_errors(self._folder.path):
            return list(Ledger(self._folder, self._folder.updates()))

    def revoke(
        self, classes: str | Iterable[str] = (), images: Places = (), updates: Iterable[int] = ()
    ) -> UpdateReport:
        """Drops corrections, so that later deliveries count as they stand. No label changes yet.

        Args:
            classes: The old names of classes that were renamed, merged or removed.
            images: Images that were relabeled, removed or erased, named as for `remove`.
            updates: The numbers of updates, all of whose corrections are dropped.
        """
        return self._edit(edits.revoke, _several(classes), _several(images), list(updates))

    def predict(self, images: Places, *, top: int = 3, ignore: str = "") -> Iterator[Prediction]:
        """Streams a prediction for each named file, and for each image below each named folder.

        `ignore` names files and folders to leave out, with commas between them.
        """
        places, top = listing.existing(images), _checked_top(top)
        paths = listing.images(places, self._folder.path, listing.Flags(ignore=ignore))
        return self._classifier().predict(paths, top)

    def evaluate(
        self, labeled: Places, out: Place | None = None, *, top: int = 3, **layout: str
    ) -> Evaluation:
        """Scores the model on labeled images, laid out as for `update`, or on their test part.

        With `out`, also writes a table and a confusion plot there. `layout` is as for `update`.
        """
        places, top, model = listing.existing(labeled), _checked_top(top), self._classifier()
        target = None if out is None else path_of(out)
        with reporting_os_errors(target or self._folder.path):
            if target:
                destinations.require_outside(target, self._folder.path, *places)
                evaluation_files.check_place(target)
            scored = evaluation.evaluate(
                model, self._folder, places, top, self._stated_rate(), listing.Flags(**layout)
            )
            if target:
                evaluation_files.save(scored, target)
        return scored

    def discover(
        self, images: Places, out: Place | None = None, *, fineness: float = 1.0
    ) -> Discovery:
        """Finds groups of images that resemble no known class. `out` receives a review page.

        A `fineness` above 1 gives more and smaller groups, and one below 1 fewer and larger ones.
        """
        if not 0.25 <= fineness <= 4:
            raise UserError(f"fineness must be from 0.25 to 4, not {fineness}")
        places, model = listing.existing(images), self._model()
        target = None if out is None else path_of(out)
        with reporting_os_errors(target or self._folder.path):
            if target:
                destinations.require_outside(target, self._folder.path, *places)
                review.check_place(target)
            rate = self._stated_rate() or 0
            paths = listing.images(places, self._folder.path)
            found = discover.discover(model, self._folder, paths, fineness, rate)
            if not found.images:
                raise UserError("none of the images can be read")
            if target:
                review.save(found, model, self._folder, target)
        return found

    def export(self, out: Place, *, onnx: bool = False, top: int = 3) -> None:
        """Writes a folder that serves `predict`'s answers with only Pillow and JAX.

        With `onnx`, it needs ONNX Runtime in place of JAX. That takes the extra `onnx`.
        """
        model, target, top = self._classifier(), path_of(out), _checked_top(top)
        with reporting_os_errors(target):
            destinations.require_outside(target, self._folder.path)
            export.save(model, target, onnx, top)

    def _edit(self, change: Callable[..., UpdateReport], *arguments: object) -> UpdateReport:
        with reporting_os_errors(self._folder.path):
            return edits.perform(self._folder, change, *arguments)

    def _stated_rate(self) -> float | None:
        return self._folder.latest()["report"].get("false_alarm_rate")

    def _model(self) -> Model:
        with reporting_os_errors(self._folder.path):
            history = self._folder.updates()
            if not self._loaded or self._loaded[0] != history[-1]:
                self._loaded = history[-1], Model.latest(self._folder, history)
        return self._loaded[1]

    def _classifier(self) -> Model:
        model = self._model()
        if not model.class_sizes.any():
            raise UserError(f"{self._folder.path} has no class yet; update it with labeled images")
        return model


def _several(texts: Places) -> list[str]:
    return [os.fspath(t) for t in ([texts] if isinstance(texts, str | os.PathLike) else texts)]


def _checked_top(top: int) -> int:
    if not 1 <= top <= 100:
        raise UserError(f"top must be from 1 to 100, not {top}")
    return top
