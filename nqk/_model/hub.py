"""One commit of a model on the Hugging Face hub, fetched file by file into its local cache."""

import json
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors, utils

from nqk._errors import CheckpointError, HubUnreachableError, keyword
from nqk._model.disk_space import Need, check_disk_space
from nqk._model.downloads import claim_folder
from nqk._model.folders import Folder, is_within_folder
from nqk._model.output import atomic_output
from nqk._model.reading import SourceFile, read_json
from nqk._model.remote_shard import RemoteShard

_PATIENCE_SECONDS = 20
# As in huggingface_hub, which repeats downloads but neither a listing nor a header's request.
_PAUSES = 1, 2, 4, 8, 8
_PASSING_STATUSES = 408, 429, 500, 502, 503, 504
_LONGEST_WAIT = 300  # seconds: the window of the hub's rate limit
_NO_NETWORK = "ConnectError", "ConnectTimeout", "ConnectionError"
_RATE_LIMIT = "the hub's rate limit was reached; wait a few minutes, or run `hf auth login`"
_LISTINGS = "nqk", "trees"
"""The cache's folders that list each commit's files: ours, and `snapshot_download`'s."""

T = TypeVar("T")


def cache_folder(name: str) -> Path:
    """Where the client keeps every commit of the model."""
    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"


def cache_need(nbytes: int) -> Need:
    advice = "set HF_HUB_CACHE to a folder on another disk"
    return Need(Path(constants.HF_HUB_CACHE).expanduser(), nbytes, "the download", advice)


class HubFolder(Folder):
    """A hub model's files. Offline, the cached commit serves, and an uncached file is an error.

    Only a listing tells a file that the model lacks from one that was never downloaded. The weights
    list themselves, so `weights_only` does without one.

    In a run that keeps no download, the cache is only read, and shards become `RemoteShard`s.
    """

    def __init__(self, name: str, revision: str | None, *, weights_only: bool = False) -> None:
        self._name, self._revision = name, revision or "main"
        self._cache = cache_folder(name)
        self._reference = self._cache / "refs" / self._revision
        self._outage: str | None = None
        self._headers: dict[str, Any] = {}
        self._remote_shards: dict[str, RemoteShard] = {}
        self._downloads = claim_folder()
        self.keeps_downloads = self._downloads is None
        self._commit = self._revision
        with suppress(OSError, ValueError):
            self._commit = self._reference.read_text(encoding="ascii").strip()
        listing = partial(
            hub.model_info, name, revision=revision, timeout=_PATIENCE_SECONDS, files_metadata=True
        )
        try:
            info = self._ask(listing, is_cached=self._snapshot.is_dir())
        except HubUnreachableError as error:
            self._outage = str(error)
            self._sizes = self._cached_listing(weights_only=weights_only)
        else:
            self._commit = info.sha or self._revision
            self._sizes = {file.rfilename: file.size for file in info.siblings or ()}
        for outside in (n for n in (self._commit, *self._sizes) if not is_within_folder(n)):
            raise CheckpointError(
                f"{name} lists a file outside its folder: {outside}; download the files that you"
                " trust, and name their folder"
            )
        super().__init__(self._snapshot)
        if self._outage:
            self.notes = [f"Read from the cache, at commit {self._commit:.12}: {self._outage}."]

    @property
    def _snapshot(self) -> Path:
        return self._cache / "snapshots" / self._commit

    def _cached_listing(self, *, weights_only: bool) -> dict[str, int | None]:
        if not self._snapshot.is_dir():
            raise HubUnreachableError(
                f"{self._outage}, and {self._name} is neither in its cache nor a path here;"
                " try again later, or name a local folder"
            )
        for folder in _LISTINGS:
            with suppress(CheckpointError, LookupError, TypeError, AttributeError):
                listing = read_json(SourceFile.at(self._cache / folder / f"{self._commit}.json"))
                return {name: entry["size"] for name, entry in listing["files"].items()}
        if not weights_only:
            raise HubUnreachableError(
                f"{self._outage}, and nothing shows that the cache holds all of {self._name};"
                f" run this online once, or name {self._snapshot} to take it as it is"
            )
        held = (path for path in self._snapshot.rglob("*") if path.is_file())
        return dict.fromkeys(path.relative_to(self._snapshot).as_posix() for path in held)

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

    def stray_link(self, name: str, *, may_leave: bool = True) -> None:
        """The hub has no links."""

    def _within(self, folder: Path) -> Path:
        """A run may read two models, such as an adapter and its base."""
        return folder / self._cache.name / self._commit

    def _place(self, name: str) -> Path:
        """Where the file is, or will be once it is fetched."""
        if self._downloads is None or (self.path / name).is_file():
            return self.path / name
        return self._within(self._downloads) / name

    def file(self, name: str) -> SourceFile:
        if name in self._remote_shards:
            return self._remote_shards[name]
        if (place := self._place(name)).is_file():
            cached = self._at(name, place)
            if self._outage and self._sizes[name] not in (None, cached.size):
                raise CheckpointError(
                    f"{cached.path} has not the size that the hub gave; delete it"
                )
            return cached
        if self._sizes[name] is None:  # Some mirrors list no sizes.
            address = hub.hf_hub_url(self._name, name, revision=self._commit)
            self._sizes[name] = self._ask(partial(hub.get_hf_file_metadata, address), name).size
        return SourceFile(Path(self.describe(name)), self._sizes[name] or 0)

    def fetch(self, name: str) -> SourceFile:
        if self._place(name).is_file():
            return self.file(name)
        return self._at(name, self._download(name, self._downloads))

    def _at(self, name: str, place: Path) -> SourceFile:
        """A file that will not be kept goes by its name on the hub."""
        file = SourceFile.at(place)
        is_kept = self.keeps_downloads or place == self.path / name
        return file if is_kept else replace(file, path=Path(self.describe(name)))

    def _download(self, name: str, folder: Path | None) -> Path:
        """Into the cache, unless there is a `folder`."""
        download = partial(hub.hf_hub_download, self._name, name, revision=self._commit)
        return Path(self._ask(partial(download, local_dir=folder and self._within(folder)), name))

    def _read_range(self, name: str, first: int, count: int) -> bytes:
        def request() -> bytes:
            span = {"Range": f"bytes={first}-{first + count - 1}", "Accept-Encoding": "identity"}
            # This run listed the model online. A converter's process is offline for all else.
            was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, False
            try:
                answer = hub.get_session().get(
                    hub.hf_hub_url(self._name, name, revision=self._commit),
                    headers=utils.build_hf_headers() | span,  # type: ignore[attr-defined]
                    timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
                )
            finally:
                constants.HF_HUB_OFFLINE = was_offline
            utils.hf_raise_for_status(answer)  # type: ignore[attr-defined]
            return answer.content

        if len(content := self._ask(request, name)) != count:
            raise CheckpointError(
                f"{self.describe(name)}: the hub sent {len(content):,} bytes for a range of"
                f" {count:,}, and {keyword('shard_by_shard')} must read parts of files; leave that"
                " out"
            )
        return content

    def _remote_shard(self, name: str, downloads: Path) -> RemoteShard:
        file, folder = self.file(name), downloads / "shard"
        return RemoteShard(
            file.path,
            file.size,
            self._within(folder) / name,
            folder=folder,
            read_range=partial(self._read_range, name),
            download=partial(self._download, name, folder),
        )

    def remote_header(self, name: str) -> Any:
        if name not in self._headers:
            parse = partial(hub.parse_safetensors_file_metadata, revision=self._commit)
            self._headers[name] = self._ask(partial(parse, self._name, name), name)
        return self._headers[name]

    def download(self, names: Iterable[str], shards: Iterable[str] = ()) -> bool:
        names, shards = list(names), list(shards)
        if self._downloads:
            for name in (name for name in shards if not self.file(name).location):
                self._remote_shards[name] = self._remote_shard(name, self._downloads)
        else:
            names += shards
        if not self._outage:
            nbytes = sum(file.size for file in map(self.file, set(names)) if not file.location)
            own = self._downloads and Need(self._downloads.parent, nbytes, "the download")
            check_disk_space(own or cache_need(nbytes))
        for name in names:
            self.fetch(name)
        if not (self._outage or self._downloads):
            # A run with no network looks for the revision's commit, and for that commit's files.
            files = {name: {"size": size} for name, size in self._sizes.items()}
            _keep(self._cache / _LISTINGS[0] / f"{self._commit}.json", json.dumps({"files": files}))
            if self._revision != self._commit:
                _keep(self._reference, self._commit)
        return True

    def _ask(self, request: Callable[[], T], file: str = "", *, is_cached: bool = False) -> T:
        """Repeats the request after a passing fault. Any other becomes a line with the cause."""
        if self._outage:
            raise HubUnreachableError(
                f"{self._outage}, and its cache lacks {self.describe(file)}; try again later"
            )
        attempt = 0
        while True:
            try:
                return request()
            except Exception as error:  # The client's transport and its errors vary by release.
                # Someone who works offline should not wait long for what is in the cache.
                is_offline = is_cached and type(error).__name__ in _NO_NETWORK
                failure, asked = self._explained(error, file), _asked_wait(error)
                has_tries = attempt < (1 if is_offline else len(_PAUSES))
                is_passing = isinstance(failure, HubUnreachableError) and _is_passing(error)
                if not (is_passing and has_tries and asked <= _LONGEST_WAIT):
                    raise failure from None
            time.sleep(max(_PAUSES[attempt], asked))
            attempt += 1

    def _explained(self, error: Exception, file: str) -> Exception:
        match error:
            case errors.HFValidationError():
                cause = (
                    "no such file or folder, and not a valid hub name; give a path, or a hub name"
                    " as owner/model"
                )
            case errors.GatedRepoError():
                cause = "the model is gated; accept its terms on the hub, then run `hf auth login`"
            case errors.DisabledRepoError():
                cause = "the hub has disabled this model; use another copy"
            case errors.RevisionNotFoundError():
                cause = (
                    f"the hub has no revision {self._revision} of this model; check"
                    f" {keyword('revision')}"
                )
            case errors.SafetensorsParsingError():
                cause = (
                    f"{file} has a damaged header, or one too large to read before a download;"
                    " download the model with `hf download`, and name its folder"
                )
            case OSError(errno=int()) if not isinstance(error, ConnectionError | TimeoutError):
                return error  # The cache's disk is full or read-only.
            case _:
                answers = (e for e in (error, error.__cause__) if _response(e) is not None)
                answer = next(answers, None)
                status = answer and _response(answer).status_code
                if status == 429:
                    return HubUnreachableError(_RATE_LIMIT)
                if status not in (401, 402, 403, 404):
                    fault = f"HTTP {status}" if status else type(error).__name__
                    return HubUnreachableError(f"cannot reach the model hub ({fault})")
                cause = _refusal(status, getattr(answer, "server_message", None), file)
        return CheckpointError(f"{self._name}: {cause}")


def _response(error: BaseException | None) -> Any:
    return getattr(error, "response", None)


def _is_passing(error: Exception) -> bool:
    if (response := _response(error)) is not None:
        return response.status_code in _PASSING_STATUSES
    # The client raises the first once its own retries are spent.
    return not isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled)


def _asked_wait(error: Exception) -> int:
    """The seconds for which the hub asks to be left alone."""
    headers = getattr(_response(error), "headers", {})
    found = re.search(r"\br=0\s*;\s*t=(\d{1,9})", headers.get("RateLimit", ""))
    found = found or re.fullmatch(r"(\d{1,9})", headers.get("Retry-After", ""))
    return int(found[1]) if found else 0


def _refusal(status: int, message: str | None, file: str) -> str:
    if status == 402:
        said = f" ({message})" if message else ""
        return (
            f"the hub asks for payment, for this model or for more downloads{said}; see the model's"
            " page there"
        )
    if file:
        return (
            f"the hub refuses its file {file} (HTTP {status}); it may be gated or paid, so see its"
            " page there, and run `hf auth login`"
        )
    return (
        f"no such file or folder, and the hub has no such model for you (HTTP {status});"
        " check the name, or run `hf auth login` if it is private"
    )


def _keep(path: Path, text: str) -> None:
    """The cache may be read-only."""
    with suppress(OSError), atomic_output(path, [], force=True) as partial_file:
        partial_file.write_text(text, encoding="ascii")
