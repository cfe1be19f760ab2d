"""Reads what an update is given: digests first, then features of only as many as can be kept."""

import dataclasses
import hashlib
import heapq
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import tqdm

from ocl_jax._text import counted, printable
from ocl_jax.data.naming import lookalike_warnings, sort_names, unify_spellings
from ocl_jax.errors import UserError
from ocl_jax.learner.inputs import labels, listing
from ocl_jax.learner.inputs.features import Embedded, Embedder, key_of
from ocl_jax.learner.storage import examples
from ocl_jax.learner.storage.folder import Folder

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Offer:
    """An update's files, not yet decoded.

    Attributes:
        labeled: The key, the path and the class name of each labeled file that will be read.
        unlabeled: The key and the path of each unlabeled one that will be read.
        passed_over: How many more there were than the model has room for.
        fingerprint: A digest of all images and labels, whatever their names and order.
        originals: The key of the original of each file that is the model's own copy of it.
    """

    labeled: list[tuple[bytes, str, str]]
    unlabeled: list[tuple[bytes, str]]
    passed_over: int
    fingerprint: str
    originals: Mapping[bytes, bytes]


def survey(
    labeled: Sequence[Path],
    unlabeled: Sequence[Path],
    model: Folder,
    known: Collection[bytes],
    old_classes: Sequence[str] = (),
) -> Offer:
    """Lists and digests the files. Those whose keys are `known` are never passed over."""
    rows = [row for source in labeled for row in labels.read(source, model.path, old_classes)]
    same = unify_spellings((name for _, name in rows), old_classes)
    rows = [(path, same[name]) for path, name in rows]
    originals, count, total = model.copies(known, (path for path, _ in rows)), 0, 0

    def digested(files: Iterable[tuple[str, str]]) -> Iterator[tuple[bytes, str, str]]:
        nonlocal count, total
        for path, name in tqdm.tqdm(files, "Listing", leave=False, disable=None, delay=1):
            key = originals.get(digest := key_of(path), digest)
            count += 1
            total += int.from_bytes(hashlib.sha256(key + name.encode()).digest())
            yield key, path, name

    classes: dict[str, list[tuple[bytes, str, str]]] = {}
    for row in digested(rows):
        classes.setdefault(row[2], []).append(row)
    chosen = []
    for members in classes.values():
        fresh = (row for row in members if row[0] not in known)
        chosen += [row for row in members if row[0] in known]
        chosen += _lowest(fresh, examples.MOST_PER_CLASS)
    pile = digested((path, "") for path in listing.to_train_on(unlabeled, model.path))
    files = [(key, path) for key, path, _ in _lowest(pile, examples.MOST_UNLABELED)]
    passed_over = count - len(chosen) - len(files)
    return Offer(chosen, files, passed_over, f"{total % 2**256:064x}", originals)


def _lowest(rows: Iterable[tuple[bytes, str, str]], count: int) -> list[tuple[bytes, str, str]]:
    """The rows of the lowest keys, and every row whose file gave no key, so that it is named."""
    keyless: list[tuple[bytes, str, str]] = []

    def keyed() -> Iterator[tuple[bytes, str, str]]:
        for row in rows:
            if row[0]:
                yield row
            else:
                keyless.append(row)

    return heapq.nsmallest(count, keyed()) + keyless


def readable(
    embedder: Embedder, paths: Iterable[str], skipped: dict[str, str]
) -> Iterator[list[Embedded]]:
    """Streams the readable files in blocks. The others are logged and added to `skipped`."""
    for block in embedder.files(paths):
        for image in block:
            if image.error:
                skip(image.path, image.error, skipped)
        yield [image for image in block if not image.error]


def embed(embedder: Embedder, paths: Iterable[str], skipped: dict[str, str]) -> list[Embedded]:
    """All of `readable` at once."""
    return [image for block in readable(embedder, paths, skipped) for image in block]


def embed_labeled(
    embedder: Embedder, offer: Offer, skipped: dict[str, str]
) -> list[tuple[Embedded, str]]:
    """As `embed`, with class names. An image that is given two different names is skipped."""
    paths = dict.fromkeys(path for _, path, _ in offer.labeled)
    images = {
        image.path: dataclasses.replace(image, key=offer.originals.get(image.key, image.key))
        for image in embed(embedder, paths, skipped)
    }
    rows = [(images[path], name) for _, path, name in offer.labeled if path in images]
    names: dict[bytes, set[str]] = {}
    for image, name in rows:
        names.setdefault(image.key, set()).add(name)
    for image, _ in rows:
        if len(names[image.key]) > 1 and image.path not in skipped:
            both = " and ".join(sorted(names[image.key]))
            skip(image.path, f"the same image is labeled {both}", skipped)
    return [(image, name) for image, name in rows if image.path not in skipped]


def embed_tests(
    embedder: Embedder,
    sources: Sequence[Path],
    model: Folder,
    classes: Sequence[str],
    learned: Collection[bytes],
    skipped: dict[str, str],
) -> list[tuple[Embedded, str]]:
    """The images of the sources' test parts, each once, but for those that were `learned`."""
    rows = [
        row for source in sources for row in labels.read(source, model.path, classes, test=True)
    ]
    same = unify_spellings((name for _, name in rows), classes)
    offer = Offer(
        [(b"", p, same[n]) for p, n in rows], [], 0, "", model.copies(learned, dict(rows))
    )
    distinct = {image.key: (image, n) for image, n in embed_labeled(embedder, offer, skipped)}
    if not distinct:
        raise UserError("none of the test images can be used")
    fresh = [row for key, row in distinct.items() if key not in learned]
    if not fresh:
        raise UserError("the model has learned from all of these images; test it on others")
    if seen := len(distinct) - len(fresh):
        _log.warning("Left out %s that the model has learned from.", counted(seen, "test image"))
    return fresh


def skip(path: str, reason: str, skipped: dict[str, str]) -> None:
    """Names a file that is left out, and counts it."""
    _log.warning("Skipped %s: %s", printable(path), printable(reason))
    skipped[path] = reason


def extend_classes(old: Sequence[str], names: Iterable[str]) -> tuple[str, ...]:
    """The old names in their places, then the new ones."""
    new = sort_names(set(names) - set(old))
    for warning in lookalike_warnings(new, old):
        _log.warning("Warning: %s; if by mistake, roll back.", warning)
    return (*old, *new)
