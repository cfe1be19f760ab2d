"""Fetches data sets into the cache."""

import hashlib
import importlib.util
import logging
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ocl_jax.data import cache
from ocl_jax.data.catalog import TFDS_PREFIX, Download
from ocl_jax.data.readers import tfds as tfds_reader
from ocl_jax.data.source import DISK_FULL, reading
from ocl_jax.errors import MissingDataError, UserError, describe

CONNECT_SECONDS = 8.0
SILENCE_SECONDS = 30.0


def fetch(name: str, downloads: Sequence[Download]) -> Path:
    """Returns a folder of the official files, downloading those that are absent or damaged."""
    if not downloads:
        raise MissingDataError(f"{name} has no open download;")
    folder = cache.cache_dir() / "downloads" / name
    files = {folder / _file_name(download): download for download in downloads}
    with reading(str(folder)):
        wanted = [file for file, download in files.items() if not _is_intact(file, download)]
    if wanted:
        with cache.writing(folder):
            folder.mkdir(exist_ok=True)
            for file in wanted:
                if not _is_intact(file, files[file]):  # Another process may have held the lock.
                    _retrieve(name, file, files[file])
    return folder


def is_present(name: str, downloads: Sequence[Download]) -> bool:
    """Returns whether the official files have been downloaded, without checking their content."""
    folder = cache.cache_dir() / "downloads" / name
    return bool(downloads) and all((folder / _file_name(d)).exists() for d in downloads)


def prepare_tfds(name: str) -> Path:
    """Returns the folder of the set `tfds:NAME`, having TFDS prepare it the first time."""
    data_dir = cache.cache_dir() / "tfds"
    with tfds_reader.library() as tfds:
        try:
            builder = tfds.builder(name.removeprefix(TFDS_PREFIX), data_dir=data_dir, try_gcs=False)
            if not builder.is_prepared():
                tfds_reader.choose_features(tfds, builder.info)  # Fail before a long download.
                with cache.writing(data_dir / builder.name):
                    _prepare(name, tfds, builder)
        except UserError:
            raise
        except tfds.core.DatasetNotFoundError:
            raise UserError(
                f"TensorFlow Datasets has no set called {name.removeprefix(TFDS_PREFIX)!r}."
            ) from None
        except Exception as error:
            raise _not_prepared(name, error) from error
    return Path(builder.data_dir)


def _file_name(download: Download) -> str:
    return download.url.rpartition("/")[2]


def _is_intact(file: Path, download: Download) -> bool:
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest() == download.sha256
    except (FileNotFoundError, NotADirectoryError):
        return False


def _retrieve(name: str, file: Path, download: Download) -> None:
    """Downloads into a hidden file, which a later call continues, and names it once it is right."""
    import requests

    from ocl_jax.data import transfer

    if file.exists():
        logging.getLogger(__name__).warning("%s is damaged; downloading it again", file)
    partial = file.with_name(f".{file.name}.partial")
    _require_reachable(name, download.url, download.other_copy)
    # What an earlier call left may be damaged, so a wrong checksum then gets a fresh start.
    for _ in range(2 if partial.exists() else 1):
        try:
            transfer.complete(partial, download.url, (CONNECT_SECONDS, SILENCE_SECONDS))
        except requests.HTTPError as error:
            cause = describe(error).partition(" for url")[0]
            break
        except transfer.BROKEN:
            cause = "the connection broke or went silent"
            break
        if _is_intact(partial, download):
            partial.replace(file)
            return
        partial.unlink()
        cause = "the file does not have the official checksum"
    kept = partial.stat().st_size if partial.exists() else 0
    again = f"the same command goes on from {kept / 1e6:.1f} MB" if kept else "try again"
    raise _missing(f"Cannot download {download.url}: {cause}; {again}, or", download.other_copy)


def _require_reachable(name: str, url: str, other_copy: str = "") -> None:
    """Fails within `CONNECT_SECONDS` unless the server gives some answer."""
    from ocl_jax.data import transfer

    if not transfer.answers(url, CONNECT_SECONDS):
        host = urllib.parse.urlsplit(url).hostname
        raise _missing(f"Cannot reach {host} to download {name}; fetch {url} and", other_copy)


def _missing(cause: str, other_copy: str) -> MissingDataError:
    advice = (
        f" `hf download {other_copy} --repo-type dataset --local-dir DIR` makes such a copy, "
        "whose order of images, and so a seed's result, may differ."
    )
    return MissingDataError(cause, advice if other_copy else "")


def _prepare(name: str, tfds: Any, builder: Any) -> None:
    # TFDS downloads without a time-out.
    if url := next((url for url in builder.url_infos or () if url.startswith("http")), None):
        _require_reachable(name, url)
    try:
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False),
            file_format="array_record" if importlib.util.find_spec("array_record") else "tfrecord",
        )
    except Exception as error:
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise
        raise _not_prepared(name, error) from error


def _not_prepared(name: str, error: Exception) -> UserError:
    # TFDS wraps some import errors in its own, keeping only the text.
    if "No module named 'tensorflow'" in str(error):
        install = "run `pip install 'ocl-jax[tfds]'`"
        return MissingDataError(f"Preparing {name} needs TensorFlow; {install}, or")
    return MissingDataError(f"Cannot prepare {name}: {describe(error)};")
