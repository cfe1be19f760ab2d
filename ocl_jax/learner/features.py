"""Turns image files into features, a few at a time."""

import contextlib
import dataclasses
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tqdm

from ocl_jax.data.decode import decode_each
from ocl_jax.data.feature_cache import KEY_BYTES, FeatureCache
from ocl_jax.data.images import decode_image
from ocl_jax.models.pretrained.embedding import MOST_AT_ONCE, PixelEmbedder

_LARGEST_BYTES = 2**30
FILES_AT_ONCE = MOST_AT_ONCE


@dataclasses.dataclass(frozen=True, slots=True)
class Embedded:
    """One file.

    Attributes:
        path: Where it is.
        key: A digest of its bytes, which is what identifies an image.
        features: `[d]`; empty if there is an error.
        error: Why it cannot be read, or nothing.
    """

    path: str
    key: bytes
    features: np.ndarray
    error: str = ""


class Embedder(PixelEmbedder):
    """A frozen backbone, and the cache of its features."""

    def files(self, paths: Iterable[str]) -> Iterator[list[Embedded]]:
        """Yields every file in order, in short lists. Only uncached ones are decoded."""
        backbone = self.backbone
        cache = FeatureCache(backbone.digest, backbone.image_size, backbone.weights.family.code)
        progress = tqdm.tqdm(desc="Reading", unit=" images", leave=False, disable=None, delay=1)
        paths = iter(paths)
        with contextlib.closing(cache), progress:
            while block := list(itertools.islice(paths, FILES_AT_ONCE)):
                yield self._block(block, cache)
                progress.update(len(block))

    def _block(self, paths: list[str], cache: FeatureCache) -> list[Embedded]:
        keys = [key_of(path) for path in paths]
        known = cache.get(keys)
        missing = [i for i, key in enumerate(keys) if key not in known]
        images, errors = {}, {}
        for i, (key, image) in zip(
            missing, read([paths[i] for i in missing], self.backbone.image_size), strict=True
        ):
            keys[i] = key  # The file may have changed since its digest was taken.
            if isinstance(image, str):
                errors[i] = image
            else:
                images[key] = image
        if images:
            # Copies, so that keeping one row does not keep its whole batch.
            rows = map(np.copy, self.pixels(list(images.values())))
            fresh = dict(zip(images, rows, strict=True))
            cache.put(fresh)
            known |= fresh
        return [
            Embedded(path, key, np.empty(0) if i in errors else known[key], errors.get(i, ""))
            for i, (path, key) in enumerate(zip(paths, keys, strict=True))
        ]


def read(
    paths: Sequence[str], size: int, *, stretch: bool = True
) -> list[tuple[bytes, np.ndarray | str]]:
    """Each file's key, and its pixels from `decode_image` or the reason why there are none."""

    def pixels(path: str) -> tuple[bytes, np.ndarray]:
        content = _regular(path).read_bytes()
        image, _ = decode_image(content, size, stretch=stretch)
        return hashlib.sha256(content).digest()[:KEY_BYTES], image

    length = Path(paths[0]).stat().st_size if paths and os.path.isfile(paths[0]) else 0  # noqa: PTH113
    return [(b"", x) if isinstance(x, str) else x for x in decode_each(pixels, paths, length)]


def key_of(path: str) -> bytes:
    """The digest of a file's bytes, or nothing if it cannot be read."""
    try:
        with _regular(path).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()[:KEY_BYTES]
    except (OSError, ValueError):  # `read` will give the reason.
        return b""


def _regular(path: str) -> Path:
    file = Path(path)
    if not file.is_file():  # Opening a pipe would wait for ever.
        raise ValueError("not a file" if file.exists() else "no such file")
    if file.stat().st_size > _LARGEST_BYTES:
        raise ValueError(f"larger than {_LARGEST_BYTES >> 30} GB")
    return file
