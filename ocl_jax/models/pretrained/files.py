"""Finds a backbone's files: in a folder, in Hugging Face's cache, or on its Hub."""

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from ocl_jax.errors import UserError, describe

CONFIG, TENSORS, PREPROCESSOR = "config.json", "model.safetensors", "preprocessor_config.json"
# How long the Hub may take to answer about a backbone whose weights are in the cache.
PATIENCE_SECONDS = 2.0

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_log = logging.getLogger(__name__)


class LocalFiles:
    """The files of a backbone in a folder."""

    def __init__(self, name: str) -> None:
        self._name = name

    def required(self, file: str) -> Path:
        """The path of `CONFIG` or `TENSORS`."""
        if path := self.optional(file):
            return path
        raise UserError(f"the backbone folder {self._name} has no {file}")

    def optional(self, file: str) -> Path | None:
        """The path of a file, if the backbone has it."""
        path = Path(self._name).expanduser() / file
        return path if path.is_file() else None


class HubFiles:
    """The files of one revision of a Hub model, each downloaded when it is first asked for.

    The revision is the cached one if the cache has its weights, and otherwise the newest.
    """

    def __init__(self, name: str) -> None:
        import huggingface_hub  # Slow to load, and a model folder never needs it.

        self._hub, self._name = huggingface_hub, name
        with self._asking_for(f"{CONFIG} and {TENSORS}"):
            tensors = self._hub.try_to_load_from_cache(name, TENSORS)
            self._cached = isinstance(tensors, str)
            known = tensors if isinstance(tensors, str) else self._hub.hf_hub_download(name, CONFIG)
        self._revision = Path(known).parent.name

    def required(self, file: str) -> Path:
        """The path of `CONFIG` or `TENSORS`. Given a revision, the client trusts its cache."""
        with self._asking_for(file):
            return Path(self._hub.hf_hub_download(self._name, file, revision=self._revision))

    def optional(self, file: str) -> Path | None:
        """The path of a file, if the backbone has it."""
        found = self._hub.try_to_load_from_cache(self._name, file, revision=self._revision)
        if found is not None:  # The cache also remembers which files a revision lacks.
            return Path(found) if isinstance(found, str) else None
        if self._cached and not self._answers_about(file):
            _log.warning(
                "Warning: the cache has no %s of %s and Hugging Face does not answer, so the "
                "usual values are taken.",
                file,
                self._name,
            )
            return None
        with self._asking_for(file), contextlib.suppress(self._hub.errors.RemoteEntryNotFoundError):
            return Path(self._hub.hf_hub_download(self._name, file, revision=self._revision))
        return None

    def _answers_about(self, file: str) -> bool:
        """One short request, since a download waits for minutes on a silent server."""
        url = self._hub.hf_hub_url(self._name, file, revision=self._revision)
        try:
            self._hub.get_hf_file_metadata(url, timeout=PATIENCE_SECONDS)
        except Exception as error:
            return isinstance(error, self._hub.errors.RemoteEntryNotFoundError)
        return True

    @contextlib.contextmanager
    def _asking_for(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Its HTTP library, and so its errors, vary with its version.
            raise UserError(
                f"the backbone {self._name} is not a folder, and Hugging Face did not give its "
                f"{what}: {describe(error)}. Without a network, give a folder with its files"
            ) from error


def needs_download(name: str) -> bool:
    """Whether `name` is a Hub model whose weights are not in the cache. It asks no server."""
    if Path(name).expanduser().is_dir() or not _HUB_NAME.fullmatch(name):
        return False
    import huggingface_hub

    return not isinstance(huggingface_hub.try_to_load_from_cache(name, TENSORS), str)


def locate(name: str) -> LocalFiles | HubFiles:
    """The files of the folder `name` or, if there is none, of the Hub model of that name."""
    if name and Path(name).expanduser().is_dir():
        return LocalFiles(name)
    if not _HUB_NAME.fullmatch(name):
        raise UserError(
            f"the backbone {name!r} is neither a folder nor a Hugging Face name such as "
            "facebook/dinov2-small"
        )
    return HubFiles(name)
