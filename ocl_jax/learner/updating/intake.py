"""Reads what an update is given: digests first, then features of only as many as can be kept."""

import dataclasses
import hashlib
import heapq
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import tqdm

from ocl_jax._text import counted, printable
from ocl_jax.data.manifest.layout import Layout
from ocl_jax.data.manifest.predictions import NothingCheckedError
from ocl_jax.data.naming import lookalike_warnings, sort_names, unify_spellings
from ocl_jax.errors import UserError
from ocl_jax.learner import labels, listing, reviews
from ocl_jax.learner.features import Embedded, Embedder, key_of
from ocl_jax.learner.storage import examples
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.ledger import Claim, Ledger
from ocl_jax.learner.updating.report import described

T = TypeVar("T")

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
        skipped: The reason for each file that is already known to be of no use.
    """

    labeled: list[tuple[bytes, str, str]]
    unlabeled: list[tuple[bytes, str]]
    passed_over: int
    fingerprint: str
    originals: Mapping[bytes, bytes]
    skipped: Mapping[str, str] = dataclasses.field(default_factory=dict)


def survey(
    labeled: Sequence[Path],
    unlabeled: Sequence[Path],
    model: Folder,
    ledger: Ledger,
    known: Collection[bytes],
    old_classes: Sequence[str] = (),
    layout: Layout = listing.USUAL,
    calibrate: Sequence[Path] = (),
) -> Offer:
    """Lists and digests the files, and settles their labels with the ledger's corrections.

    Files whose keys are `known` are never passed over. The pile loses every image that one of the
    sources holds out, or that is given to `calibrate`, under whatever name.
    """
    names = [*old_classes, *ledger.classes]
    rows = [claim for source in labeled for claim in _claims(source, model, names, layout)]
    same = unify_spellings((row.name for row in rows), names)
    originals = model.copies([*known, *ledger.sources()], (row.path for row in rows))
    claims, changed, count, total = [], dict[str, str](), 0, 0
    for row in _with_progress(rows):
        # A label is taken back by the image's key, so its file may be gone.
        digest = key_of(row.path) if row.name or not row.key else row.key
        key = originals.get(digest, digest)
        if key and row.key not in (b"", key):
            skip(row.path, "it is no longer the image that was reviewed", changed)
        else:
            claims.append(dataclasses.replace(row, key=key, name=same[row.name]))
            total += _term(key, same[row.name]) if row.name else 0

    classes: dict[str, list[tuple[bytes, str, str]]] = {}
    for claim in ledger.settle(claims):
        classes.setdefault(claim.name, []).append((claim.key, claim.path, claim.name))
        count += 1
    chosen = []
    for members in classes.values():
        fresh = (row for row in members if row[0] not in known)
        chosen += [row for row in members if row[0] in known]
        chosen += _lowest(fresh, examples.MOST_PER_CLASS)

    tests = _test_images(labeled, unlabeled, calibrate, model.path, names, layout)
    tested, copies = set(map(key_of, tests if unlabeled else ())) - {b""}, list[str]()

    def pile() -> Iterator[tuple[bytes, str, str]]:
        nonlocal count, total
        for path in _with_progress(listing.to_train_on(unlabeled, model.path, layout)):
            if (key := key_of(path)) in tested:
                copies.append(path)
                continue
            total += _term(key, "")
            if not ledger.leaves_out(key):
                count += 1
                yield key, path, ""

    files = [(key, path) for key, path, _ in _lowest(pile(), examples.MOST_UNLABELED)]
    if copies:
        _log.warning(
            "Left %s out of the pile, such as %s.",
            counted(len(copies), "test image"),
            printable(copies[0]),
        )
    passed_over = count - len(chosen) - len(files)
    return Offer(chosen, files, passed_over, f"{total % 2**256:064x}", originals, changed)


def _test_images(
    labeled: Sequence[Path],
    unlabeled: Sequence[Path],
    calibrate: Sequence[Path],
    model: Path,
    known: Sequence[str],
    layout: Layout,
) -> Iterator[str]:
    """Yields the paths of an update's test images."""
    for source in (*labeled, *filter(Path.is_dir, unlabeled)):
        if not (reviews.is_review(source) or reviews.is_table(source)):
            yield from labels.held_out(source, model, known, layout)
    for source in calibrate:
        yield from labels.test_images(source, model, known, layout)


def _claims(source: Path, model: Folder, known: Sequence[str], layout: Layout) -> Iterator[Claim]:
    """Yields the labels in a folder, a table or a review. Only a review tells its images' keys."""
    for place in reviews.tables_in(source) if reviews.is_review(source) else [source]:
        origin = hashlib.sha256(os.fsencode(place.resolve())).hexdigest()[:16]
        if reviews.is_table(place):
            for row in reviews.read(place):
                labels.check_class_name(row.label, str(place))
                yield Claim(row.key, row.path, row.label, origin, row.saved)
            continue
        try:
            rows = labels.read(place, model.path, known, layout)
        except NothingCheckedError as error:
            if place.is_dir() or not model.history():
                raise
            _log.warning("Warning: %s.", error)
        else:
            yield from (Claim(b"", path, name, origin) for path, name in rows)


def _term(key: bytes, name: str) -> int:
    """Returns what one image adds to a fingerprint."""
    return int.from_bytes(hashlib.sha256(key + name.encode()).digest())


def _with_progress(files: Iterable[T]) -> Iterable[T]:
    return tqdm.tqdm(files, "Listing", leave=False, disable=None, delay=1)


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
    layout: Layout = listing.USUAL,
) -> list[tuple[Embedded, str]]:
    """Returns the images of the sources' test parts under the classes' present names, each once.

    Images that were `learned`, removed or erased are left out.
    """
    ledger = Ledger(model, model.history())
    names = [*classes, *ledger.classes]
    rows = [
        row
        for source in sources
        for row in labels.read(source, model.path, names, layout, test=True)
    ]
    same = unify_spellings((name for _, name in rows), names)
    named = [(b"", path, ledger.name_now(same[name]) or same[name]) for path, name in rows]
    offer = Offer(named, [], 0, "", model.copies(learned, dict(rows)))
    found = embed_labeled(embedder, offer, skipped)
    distinct = {image.key: (image, n) for image, n in found if not ledger.leaves_out(image.key)}
    for line in described({c: n for c, n in ledger.applied.items() if c.new or c.image}):
        _log.info("Applied to the test images, from %s.", line)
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


def extend_classes(
    old: Sequence[str], names: Iterable[str], former: Iterable[str] = ()
) -> tuple[str, ...]:
    """Returns the old names in their places, then the new ones.

    Warns of a new name that looks like another, or like a `former` name of a class.
    """
    new = sort_names(set(names) - set(old))
    for warning in lookalike_warnings(new, [*old, *former]):
        _log.warning("Warning: %s; if by mistake, roll back.", warning)
    return (*old, *new)
