"""One revision of a model on the Hugging Face hub, fetched file by file into its local cache."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from nqk._files.errors import CheckpointError, HubUnreachableError
from nqk._files.folders import Folder
from nqk._files.reading import SourceFile
from nqk._files.safetensors.header import Shard, shard_of
from nqk._files.safetensors.names import is_within_folder

_PATIENCE_SECONDS = 20
_RATE_LIMIT = "the hub's rate limit was reached; wait a few minutes, or run `hf auth login`"


class HubFolder(Folder):
    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(Path(name))
        self._name, self._revision = name, revision or "main"
        with self._explained():
            info = hub.model_info(
                name, revision=revision, timeout=_PATIENCE_SECONDS, files_metadata=True
            )
        self._commit = info.sha
        self._sizes = {file.rfilename: file.size for file in info.siblings or ()}
        for outside in (file for file in self._sizes if not is_within_folder(file)):
            raise CheckpointError(f"{name} lists a file outside its folder: {outside}")

    @property
    def model_name(self) -> str:
        return self._name

    def describe(self, name: str = "") -> str:
        return f"{self._name}/{name}".removesuffix("/")

    def advice(self, name: str) -> str:
        return f"download one and name it, such as {name}"

    def entries(self, inner: str = "") -> list[str]:
        within = (name.removeprefix(inner) for name in self._sizes if name.startswith(inner))
        return sorted({inner + "".join(name.partition("/")[:2]) for name in within})

    def has(self, name: str) -> bool:
        return name in self._sizes

    def file(self, name: str) -> SourceFile:
        cached = hub.try_to_load_from_cache(self._name, name, revision=self._commit)
        if isinstance(cached, str):
            return SourceFile.at(Path(cached))
        if self._sizes[name] is None:  # Some mirrors list no sizes.
            with self._explained(name):
                address = hub.hf_hub_url(self._name, name, revision=self._commit)
                self._sizes[name] = hub.get_hf_file_metadata(address).size or 0
        return SourceFile(Path(self.describe(name)), self._sizes[name] or 0)

    def fetch(self, name: str) -> SourceFile:
        with self._explained(name):
            path = Path(hub.hf_hub_download(self._name, name, revision=self._commit))
        self.path = path.parents[name.count("/")]
        return SourceFile.at(path)

    def shard(self, name: str) -> Shard:
        if (file := self.file(name)).location:
            return super().shard(name)
        with self._explained(name):
            header = hub.parse_safetensors_file_metadata(self._name, name, revision=self._commit)
        entries = {tensor: vars(entry) for tensor, entry in header.tensors.items()}
        return shard_of(file, entries, header.metadata, 0)

    def download(self, names: Iterable[str]) -> bool:
        for name in names:
            self.fetch(name)
        # A run with no network looks in the cache for the revision's commit.
        if self._commit and self._revision != self._commit:
            with suppress(OSError):
                reference = self.path.parents[1] / "refs" / self._revision
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(self._commit, encoding="ascii")
        return True

    @contextmanager
    def _explained(self, file: str = "") -> Iterator[None]:
        """Turns the client's errors into one line that names the cause."""
        name = self._name
        try:
            yield
        except errors.HFValidationError:
            cause = "no such file or folder, and not a valid hub name"
        except errors.GatedRepoError:
            cause = "the model is gated; accept its terms on the hub, then run `hf auth login`"
        except errors.DisabledRepoError:
            cause = "the hub has disabled this model"
        except errors.RevisionNotFoundError:
            cause = f"the hub has no revision {self._revision} of this model"
        except errors.SafetensorsParsingError:
            cause = f"{file} has a damaged header, or one too large to read before it is downloaded"
        except errors.HfHubHTTPError as error:
            cause = _refusal(error, file)
        except Exception as error:  # The client's transport, and so its errors, vary by release.
            if (
                isinstance(error, OSError)
                and error.errno
                and not isinstance(error, ConnectionError)
            ):
                raise  # The cache's disk is full or read-only.
            if isinstance(error.__cause__, errors.HfHubHTTPError):
                cause = _refusal(error.__cause__, file)
            else:
                raise _unreachable(type(error).__name__) from None
        else:
            return
        raise CheckpointError(f"{name}: {cause}") from None


def _unreachable(cause: str) -> HubUnreachableError:
    return HubUnreachableError(f"cannot reach the model hub ({cause})")


def _refusal(error: errors.HfHubHTTPError, file: str) -> str:
    """Why the hub refused. Raises instead if it may serve later."""
    status = error.response.status_code
    if status == 402:
        said = f" ({error.server_message})" if error.server_message else ""
        return f"the hub asks for payment, for this model or for more downloads{said}"
    if status not in (401, 403, 404):
        raise HubUnreachableError(_RATE_LIMIT) if status == 429 else _unreachable(f"HTTP {status}")
    if file:
        return f"the hub refuses its file {file} (HTTP {status}); it may be gated or paid"
    return (
        f"no such file or folder, and the hub has no such model for you (HTTP {status});"
        " check the name, or run `hf auth login` if it is private"
    )


def cached_folder(name: str, revision: str | None, cause: str) -> Folder:
    """What earlier downloads left of the model. An `OSError` means that there is nothing."""
    path = hub.snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=[])
    return Folder(Path(path), cause)
