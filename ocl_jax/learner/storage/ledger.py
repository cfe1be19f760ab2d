"""The labels that a model was given, and the corrections that outlast later deliveries."""

import collections
import dataclasses
import datetime
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from ocl_jax.data.feature_cache import KEY_BYTES
from ocl_jax.errors import DamagedError
from ocl_jax.learner.storage import index
from ocl_jax.learner.storage.examples import Examples, source_of
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.index import Entry

_UNSTORED = "unstored"


@dataclasses.dataclass(frozen=True)
class Correction:
    """A change to a class or to one image's label, which updates apply to what they are given.

    Attributes:
        old: The labels that it overrules. Empty for an image that was erased or had no label.
        new: The label that holds instead; empty if the class or the image is left out.
        update: The number of the update that made it.
        image: The image's id, or a digest of an erased image's id. Empty for a whole class.
        source: The image's file name with that of its folder, if known.
        origin: A digest of the path of the folder or table that gave the new label, if one did.
        saved: When that table was saved, in seconds since 1970, if it is a review's.
    """

    old: tuple[str, ...]
    new: str
    update: int
    image: str = ""
    source: str = ""
    origin: str = ""
    saved: float = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Claim:
    """A label as a delivery gives it.

    Attributes:
        key: The image's; empty if its file cannot be read.
        path: The image's file.
        name: The class, or nothing if a review takes the image's label back.
        origin: A digest of the path of the folder or table.
        saved: When a review's table was saved, in seconds since 1970; 0 for any other origin.
    """

    key: bytes
    path: str
    name: str
    origin: str = ""
    saved: float = 0


class Ledger:
    """A working copy of a model's corrections, on which one update records its own.

    Attributes:
        update: The number of that update.
        classes: The correction of each class name that was renamed, merged or removed.
        images: The correction of each image that has one, by `Correction.image`.
        labels: The label of every image that was ever given one, once `load_labels` has run.
        made: The corrections of labels that `settle` has made.
        applied: For each earlier correction, on how many images it has taken effect.
    """

    def __init__(self, folder: Folder, history: Sequence[Entry]) -> None:
        self._folder, self._history = folder, history
        self._entry = history[-1] if history else {}
        try:
            found = [
                Correction(**one | {"old": tuple(one["old"])})
                for one in self._entry.get("corrections", ())
            ]
            self.classes = {one.old[0]: one for one in found if not one.image}
        except (KeyError, TypeError, IndexError) as error:
            raise DamagedError(
                f"{folder.path / index.NAME} is damaged: its corrections are incomplete; restore "
                "it from a copy of the folder"
            ) from error
        self.images = {one.image: one for one in found if one.image}
        self.update = len(history) + 1
        self.labels: dict[bytes, str] = {}
        self.made: list[Correction] = []
        self.applied: collections.Counter[Correction] = collections.Counter()

    def load_labels(self, classes: Sequence[str], memory: Examples) -> None:
        """Fills `labels` with those of the model's memory, and those that it had no room for."""
        if name := self._entry.get("files", {}).get(_UNSTORED):
            for label, keys in self._folder.read_arrays(name).items():
                self.labels |= dict.fromkeys(map(bytes, keys), label.removeprefix("class/"))
        rows = memory[memory.labeled]
        self.labels |= zip(rows.key_list(), (classes[n] for n in rows.labels), strict=True)

    def saved_into(self, entry: Entry, memory: Examples) -> Entry:
        """Returns a history's entry with the corrections, and the labels that the memory lacks."""
        unstored = collections.defaultdict(list)
        for key in sorted(self.labels.keys() - set(memory[memory.labeled].key_list())):
            unstored[f"class/{self.labels[key]}"].append(np.frombuffer(key, np.uint8))
        files = {part: name for part, name in entry["files"].items() if part != _UNSTORED}
        if unstored:
            arrays = {label: np.stack(keys) for label, keys in unstored.items()}
            files[_UNSTORED] = self._folder.write_arrays(arrays)
        corrections = [{k: v for k, v in vars(c).items() if v or k in ("old", "new")} for c in self]
        return entry | {"files": files, "corrections": corrections}

    def __iter__(self) -> Iterator[Correction]:
        return iter(sorted([*self.classes.values(), *self.images.values()], key=lambda c: c.update))

    def sources(self) -> dict[bytes, str]:
        """Returns the source of each image that has a correction, by its key."""
        return {bytes.fromhex(image): one.source for image, one in self.images.items()}

    def name_now(self, name: str) -> str:
        """Returns what a class name stands for today, which is nothing if the class was removed."""
        if correction := self.classes.get(name):
            self.applied[correction] += 1
        return correction.new if correction else name

    def leaves_out(self, key: bytes) -> bool:
        """Returns whether an image was removed or erased, and has had no label since."""
        correction = self.images.get(key.hex()) or self.images.get(id_when_erased(key))
        if correction and not correction.new:
            self.applied[correction] += 1
            return True
        return False

    def settle(self, claims: Iterable[Claim]) -> list[Claim]:
        """Returns the labels to learn from a delivery, and records those that correct the model.

        An image that is left with several labels keeps them all, and nothing is recorded of it.
        """
        by_key, now = collections.defaultdict(list), dict[tuple[bytes | str, str], str]()
        for claim in claims:
            if (image := (claim.key or claim.path, claim.name)) not in now:  # Each counts once.
                now[image] = self.name_now(claim.name)
            if (name := now[image]) or not claim.name:
                by_key[claim.key].append(dataclasses.replace(claim, name=name))
        settled = by_key.pop(b"", [])
        for key, given in by_key.items():
            standing = self._standing(key, given)
            if len({claim.name for claim in standing}) == 1:
                self._record(standing[0])
            settled += standing
        return [claim for claim in settled if claim.name]

    def rename(self, names: Mapping[str, str]) -> None:
        """Records that classes have these new names, or are removed where the name is empty."""

        def now(name: str) -> str:
            return names.get(name, name)

        self.labels = {key: now(name) for key, name in self.labels.items() if now(name)}
        for one in list(self.images.values()):
            old = tuple(dict.fromkeys(now(n) for n in one.old if now(n) not in ("", now(one.new))))
            self.images[one.image] = dataclasses.replace(one, old=old, new=now(one.new))
            if one.old and not old:
                del self.images[one.image]
        self.classes = {n: dataclasses.replace(c, new=now(c.new)) for n, c in self.classes.items()}
        for name in sorted(self.classes.keys() & names.values()):
            # The name is a class's again. Images that once had it must not follow it there.
            moved = self.classes.pop(name)
            for key, label in self.labels.items():
                if label == moved.new != name:
                    self._overrule(key, name, label)
        self.classes |= {n: Correction((n,), to, self.update) for n, to in names.items() if n != to}

    def remove(self, key: bytes, source: str) -> None:
        """Records that an image's label was wrong, or that the image is not wanted."""
        self._overrule(key, self.labels.pop(key, ""), "", source)

    def erase(self, key: bytes) -> None:
        """Keeps only a digest of an image's key, by which to leave it out."""
        self.labels.pop(key, None)
        self.images.pop(key.hex(), None)
        self.images[id_when_erased(key)] = Correction((), "", self.update, id_when_erased(key))

    def revoke(self, correction: Correction) -> None:
        """Drops a correction, so that the next delivery counts as it stands."""
        if correction.image:
            del self.images[correction.image]
        else:
            del self.classes[correction.old[0]]

    def _standing(self, key: bytes, claims: list[Claim]) -> list[Claim]:
        """Returns those of one image's claims that no correction and no other claim overrules."""
        if erased := self.images.get(id_when_erased(key)):
            self.applied[erased] += 1
            return []
        last = max(claim.saved for claim in claims)
        claims = [claim for claim in claims if claim.saved in (0, last)]
        correction = self.images.get(key.hex())
        if correction and (lost := {c for c in claims if self._overrules(correction, c)}):
            self.applied[correction] += 1
            claims = [claim for claim in claims if claim not in lost]
        # An origin that only repeats the model's label yields to one that corrects it.
        repeating = {claim.origin for claim in claims if claim.name == self.labels.get(key, "")}
        claims = [claim for claim in claims if claim.origin not in repeating] or claims
        return [claim for claim in claims if claim.name] or claims

    def _overrules(self, correction: Correction, claim: Claim) -> bool:
        """A later review may change a correction, and so may the folder or table that made it."""
        if not claim.saved:
            return claim.name in correction.old and claim.origin != correction.origin
        made = datetime.datetime.fromisoformat(self._history[correction.update - 1]["time"])
        return claim.saved < (correction.saved or made.timestamp()) and claim.name != correction.new

    def _record(self, claim: Claim) -> None:
        key, old = claim.key, self.labels.pop(claim.key, "")
        if claim.name:
            self.labels[key] = claim.name
        if claim.name != old and (old or key.hex() in self.images):
            source = "" if claim.path.endswith(f"{key.hex()}.png") else source_of(claim.path)
            self._overrule(key, old, claim.name, source, claim.origin, claim.saved)
            self.made.append(dataclasses.replace(self.images[key.hex()], old=(old,) if old else ()))

    def _overrule(
        self, key: bytes, old: str, new: str, source: str = "", origin: str = "", saved: float = 0
    ) -> None:
        earlier = self.images.get(key.hex(), Correction((), "", 0))
        names = tuple(name for name in dict.fromkeys((*earlier.old, old)) if name not in ("", new))
        source = source or earlier.source
        self.images[key.hex()] = Correction(
            names, new, self.update, key.hex(), source, origin, saved
        )


def id_when_erased(key: bytes) -> str:
    """Returns the `Correction.image` of an image that was erased."""
    return hashlib.sha256(key).digest()[:KEY_BYTES].hex()
