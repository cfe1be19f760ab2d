"""Finds a backbone's files: in a folder, in Hugging Face's cache, or on its Hub."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from ocl_jax.errors import UserError, describe

CONFIG, TENSORS, PREPROCESSOR = "config.json", "model.safetensors", "preprocessor_config.json"
# How long the Hub may take to answer about a backbone whose weights are in the cache.
PATIENCE_SECONDS = 2.0

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w.-]*(?:/\w[\w.-]*)*))?")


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

    Args:
        name: Such as `facebook/dinov2-small`.
        revision: A branch, a tag or a commit. By default the main branch.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        import huggingface_hub  # Slow to load, and a model folder never needs it.

        self._hub, self._name, self._revision = huggingface_hub, name, revision
        with self._asking_for(CONFIG):
            tensors = self._hub.try_to_load_from_cache(name, TENSORS, revision=revision)
        self._cached = isinstance(tensors, str)
        self._revision = Path(str(tensors) if self._cached else self.required(CONFIG)).parent.name

    def required(self, file: str) -> Path:
        """The path of `CONFIG` or `TENSORS`. Given a commit, the client trusts its cache."""
        with self._asking_for(file):
            return Path(self._hub.hf_hub_download(self._name, file, revision=self._revision))

    def optional(self, file: str) -> Path | None:
        """The path of a file, or None if the backbone is known to lack it."""
        found = self._hub.try_to_load_from_cache(self._name, file, revision=self._revision)
        if found is not None:  # The cache also remembers which files a revision lacks.
            return Path(found) if isinstance(found, str) else None
        lacking = self._hub.errors.RemoteEntryNotFoundError
        with self._asking_for(file):
            if self._cached:  # One short request, since a download waits long on a silent server.
                url = self._hub.hf_hub_url(self._name, file, revision=self._revision)
                with contextlib.suppress(lacking):
                    self._hub.get_hf_file_metadata(url, timeout=PATIENCE_SECONDS)
            with contextlib.suppress(lacking):
                return Path(self._hub.hf_hub_download(self._name, file, revision=self._revision))
        return None

    @contextlib.contextmanager
    def _asking_for(self, file: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Its HTTP library, and so its errors, vary with its version.
            raise UserError(
                f"the backbone {self._name} is not a folder, and Hugging Face did not give its "
                f"{file}: {self._cause(error)}"
            ) from error

    def _cause(self, error: BaseException) -> str:
        """The Hub's own answer, which its client may have wrapped in a miss of the cache."""
        errors = self._hub.errors
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        log_in = "log in with `hf auth login` or set HF_TOKEN"
        causes = {
            errors.GatedRepoError: f"the model is gated; accept its terms there, and {log_in}",
            errors.RepositoryNotFoundError: f"it has no such model; for a private one, {log_in}",
            errors.RevisionNotFoundError: f"the model has no revision {self._revision}",
            errors.RemoteEntryNotFoundError: "the model has no such file",
            errors.HfHubHTTPError: f"it answered {describe(error)}",
        }
        unreached = f"{describe(error)}. Without a network, give a folder with the model's files"
        return next((text for kind, text in causes.items() if isinstance(error, kind)), unreached)


def needs_download(name: str) -> bool:
    """Whether `name` is a Hub model whose weights are not in the cache. It asks no server."""
    if Path(name).expanduser().is_dir() or not (parts := _HUB_NAME.fullmatch(name)):
        return False
    import huggingface_hub

    found = huggingface_hub.try_to_load_from_cache(parts[1], TENSORS, revision=parts[2])
    return not isinstance(found, str)


def locate(name: str) -> LocalFiles | HubFiles:
    """The files of the folder `name` or, if there is none, of the Hub's `MODEL[@REVISION]`."""
    if name and Path(name).expanduser().is_dir():
        return LocalFiles(name)
    if not (parts := _HUB_NAME.fullmatch(name)):
        raise UserError(
            f"the backbone {name!r} is neither a folder nor a Hugging Face name such as "
            "facebook/dinov2-small; a relative path starts from the current folder"
        )
    return HubFiles(parts[1], parts[2])
