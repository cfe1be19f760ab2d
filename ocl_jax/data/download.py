"""Fetches data sets into the cache. No other module uses the network."""

import contextlib
import importlib.util
import threading
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ocl_jax.data import cache
from ocl_jax.data.catalog import TFDS_PREFIX, Download
from ocl_jax.data.readers import tfds as tfds_reader
from ocl_jax.data.readers.source import DISK_FULL
from ocl_jax.errors import UserError, describe

CONNECT_SECONDS = 8.0
SILENCE_SECONDS = 30.0

_REMEDY = "give the place of your own copy with --config.data.path"


def fetch(name: str, downloads: Sequence[Download]) -> Path:
    """Returns a folder of the official files, downloading those that are absent or damaged."""
    if not downloads:
        raise UserError(f"{name} has no open download; {_REMEDY}.")
    folder = cache.cache_dir() / "downloads" / name
    if not all(_is_intact(folder, download) for download in downloads):
        with cache.writing(folder):
            for leftover in folder.glob("tmp*"):  # Pooch's, from a killed process.
                leftover.unlink()
            for download in downloads:
                if not _is_intact(folder, download):
                    _retrieve(name, folder, download)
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


def _is_intact(folder: Path, download: Download) -> bool:
    import pooch

    try:
        return pooch.file_hash(str(folder / _file_name(download))) == download.sha256
    except OSError:
        return False


def _retrieve(name: str, folder: Path, download: Download) -> None:
    import pooch
    import requests

    _require_reachable(name, download.url)
    timeout = (CONNECT_SECONDS, SILENCE_SECONDS)
    downloader = pooch.HTTPDownloader(progressbar=True, chunk_size=1 << 16, timeout=timeout)
    try:
        pooch.retrieve(
            download.url,
            f"sha256:{download.sha256}",
            fname=_file_name(download),
            path=folder,
            downloader=downloader,
        )
    except requests.HTTPError as error:
        cause = describe(error).partition(" for url")[0]
    except requests.RequestException:
        cause = "the connection broke or went silent"
    except ValueError:
        cause = "the file does not have the official checksum"
    else:
        return
    raise UserError(f"Cannot download {download.url}: {cause}; try again, or {_REMEDY}.")


def _require_reachable(name: str, url: str) -> None:
    """Fails within `CONNECT_SECONDS` unless the server gives some answer."""
    import requests

    answered = threading.Event()

    def ask() -> None:
        with contextlib.suppress(requests.RequestException):
            requests.head(url, timeout=CONNECT_SECONDS).close()
            answered.set()

    # A thread, because no time-out covers the look-up of the host's name.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(CONNECT_SECONDS)
    if not answered.is_set():
        host = urllib.parse.urlsplit(url).hostname
        raise UserError(f"Cannot reach {host} to download {name}; fetch {url} and {_REMEDY}.")


def _prepare(name: str, tfds: Any, builder: Any) -> None:
    # TFDS downloads without a time-out.
    if url := _first_url(builder):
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


def _first_url(builder: Any) -> str | None:
    return next((url for url in builder.url_infos or () if url.startswith("http")), None)


def _not_prepared(name: str, error: Exception) -> UserError:
    # TFDS wraps some import errors in its own, keeping only the text.
    if "No module named 'tensorflow'" in str(error):
        return UserError(
            f"Preparing {name} needs TensorFlow; run `pip install 'ocl-jax[tfds]'`, or {_REMEDY}."
        )
    return UserError(f"Cannot prepare {name}: {describe(error)}; {_REMEDY}.")
