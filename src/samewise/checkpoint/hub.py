"""Models on the Hugging Face hub, through its cache."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants, errors, file_download, utils

from samewise.checkpoint.files import ModelFiles
from samewise.checkpoint.gguf.choice import ANY_GGUF, in_subfolders
from samewise.errors import LoadError, brief, first_line

_log = logging.getLogger("samewise")

_GENERATION = "generation_config.json"
_FIRST_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "adapter_config.json")
_CONVERTER, _CONVERSIONS_TRIED = "SFconvertbot", 5
_PATIENT_SECONDS = 60  # What the library gives its own second tries.
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


@dataclass(frozen=True)
class _Repository:
    name: str
    cache_dir: str | None

    def download(self, file: str, revision: str | None) -> Path:
        return Path(huggingface_hub.hf_hub_download(self.name, file, revision=revision, cache_dir=self.cache_dir))

    def cached_folder(self, file: str, revision: str | None) -> Path | None:
        path = huggingface_hub.try_to_load_from_cache(self.name, file, self.cache_dir, revision)
        return Path(path).parent if isinstance(path, str) else None

    def cached_snapshot(self, revision: str | None) -> Path | None:
        """With whichever of its files were downloaded."""
        if found := next(filter(None, (self.cached_folder(file, revision) for file in _FIRST_FILES)), None):
            return found
        # A repository of GGUF files has none of those, and the library finds only a file that it is given by name.
        folder = file_download.repo_folder_name(repo_id=self.name, repo_type="model")
        snapshots = Path(self.cache_dir or constants.HF_HUB_CACHE, folder, "snapshots")
        for path in sorted(snapshots.glob(f"*/**/{ANY_GGUF}")):
            commit, *inner = path.relative_to(snapshots).parts
            if self.cached_folder("/".join(inner), revision) == path.parent:
                return snapshots / commit
        return None

    def is_known(self, file: str, commit: str) -> bool:
        """Whether the cache has the file, or knows that there is none."""
        return huggingface_hub.try_to_load_from_cache(self.name, file, self.cache_dir, commit) is not None

    def conversion_note(self, commit: str) -> Path:
        """Holds the commit of a conversion that was found, for use offline."""
        assets = Path(self.cache_dir, ".assets") if self.cache_dir else None
        return Path(huggingface_hub.cached_assets_path("samewise", self.name, "conversions", assets_dir=assets), commit)


class _HubFiles(ModelFiles):
    """One commit of a repository. Each file is downloaded on first use, with the hub's progress bar."""

    def __init__(self, repository: _Repository, revision: str | None, info: Any) -> None:
        super().__init__(repository.name, Path(), [file["rfilename"] for file in info.get("siblings") or []])
        self._repository, self._asked, self._commit = repository, revision, info.get("sha") or revision or "main"
        self.location, self.revision, self.cache_dir = repository.name, self._commit, repository.cache_dir

    def path(self, file: str) -> Path:
        if file not in self.names:
            raise self.missing(file)
        # Asking by the revision's name once is what lets the cache resolve that name offline.
        depth, cached = file.count("/"), self._repository.cached_folder(file, self._asked)
        by_name = (file in _FIRST_FILES or file.lower().endswith(".gguf")) and (
            cached is None or cached.parts[-1 - depth] != self._commit
        )
        try:
            path = self._repository.download(file, self._asked if by_name else self._commit)
        except Exception as error:  # The transfer libraries have error types of their own.
            raise _explain(self.name, self._asked, error) from error
        self._folder = path.parents[depth]
        return path

    def fingerprint(self) -> str:
        return str(self._commit)

    def fingerprint_of(self, names: Sequence[str]) -> str:
        return "/".join([self.fingerprint(), *names[:1]])

    def read_json(self, file: str) -> dict[str, Any] | None:
        if file == _GENERATION and file not in self.names and not self._repository.is_known(file, self._commit):
            with suppress(Exception):  # The cache notes that there is none.
                self._repository.download(file, self._commit)
        return super().read_json(file)

    def with_safetensors(self) -> ModelFiles:
        return self._converted

    @cached_property
    def _converted(self) -> ModelFiles:
        """The hub's bot offers conversions as pull requests. Only one that was made from this very commit will do."""
        if _has_safetensors(self):
            return self
        try:
            requests = huggingface_hub.get_repo_discussions(
                self.name, author=_CONVERTER, discussion_type="pull_request"
            )
            for request in islice(requests, _CONVERSIONS_TRIED):
                commits = huggingface_hub.list_repo_commits(self.name, revision=request.git_reference)
                if request.author == _CONVERTER and commits[1].commit_id == self._commit:
                    converted = commits[0].commit_id
                    files = _HubFiles(self._repository, converted, _look_up(self.name, converted, is_patient=True))
                    if _has_safetensors(files):
                        self._repository.conversion_note(self._commit).write_text(converted)
                        return files
        except Exception as error:  # The pickle may still do.
            _log.info("Found no safetensors conversion of %s: %s", self.name, first_line(error))
        return self

    def missing(self, what: str) -> LoadError:
        return LoadError(f"{self.name} has no {what} on the hub. Choose another model or revision.")


class _CachedFiles(ModelFiles):
    lists_all = False

    def __init__(self, repository: _Repository, folder: Path) -> None:
        super().__init__(repository.name, folder)
        self._repository = repository
        self.names |= in_subfolders(folder)

    def fingerprint(self) -> str:
        """A snapshot's folder is named after its commit."""
        return self._folder.name

    def fingerprint_of(self, names: Sequence[str]) -> str:
        return "/".join([self.fingerprint(), *names[:1]])

    def read_json(self, file: str) -> dict[str, Any] | None:
        if file == _GENERATION and not self._repository.is_known(file, self._folder.name):
            _log.warning(
                "The cache has no %s for %s. If the hub has one, answers differ. Load it online.", file, self.name
            )
        return super().read_json(file)

    def with_safetensors(self) -> ModelFiles:
        with suppress(OSError):
            if not _has_safetensors(self):
                commit = self._repository.conversion_note(self._folder.name).read_text()
                converted = _CachedFiles(self._repository, self._folder.with_name(commit))
                return converted if _has_safetensors(converted) else self
        return self

    def missing(self, what: str) -> LoadError:
        return LoadError(f"The cache has no {what} for {self.name}, and the hub is out of reach. Load it once online.")


def locate_on_hub(
    name: str, revision: str | None, cache_dir: str | None, is_enough: Callable[[ModelFiles], bool]
) -> ModelFiles:
    """A hub that is busy or out of reach is waited for only if the cached copy is not enough."""
    try:
        utils.validate_repo_id(name)
    except errors.HFValidationError as error:
        raise LoadError(f"There is no folder {brief(name)}, and that is not a valid hub id.") from error
    repository = _Repository(name, cache_dir)
    folder = repository.cached_snapshot(revision)
    cached = _CachedFiles(repository, folder) if folder else None
    try:
        info = _look_up(name, revision, is_patient=not (cached and is_enough(cached)))
    except Exception as error:  # The HTTP library's error types differ between the hub's versions.
        if cached is None:
            raise _explain(name, revision, error) from error
        _log.info("Using the cached copy of %s: %s", name, first_line(error))
        return cached
    return _HubFiles(repository, revision, info)


def _look_up(name: str, revision: str | None, *, is_patient: bool) -> Any:
    """What `model_info` asks, with the retries that it lacks: those of the library's downloads."""
    url = f"{constants.ENDPOINT}/api/models/{name}" + (f"/revision/{quote(revision, safe='')}" if revision else "")
    timeout, headers = constants.HF_HUB_ETAG_TIMEOUT, utils.build_hf_headers()
    if is_patient:
        response = utils.http_backoff("GET", url, headers=headers, timeout=max(timeout, _PATIENT_SECONDS))
    else:
        response = utils.get_session().get(url, headers=headers, timeout=timeout)
    utils.hf_raise_for_status(response)
    return response.json()


def _has_safetensors(files: ModelFiles) -> bool:
    return not files.names.isdisjoint(("model.safetensors", "model.safetensors.index.json"))


def _explain(name: str, revision: str | None, error: BaseException) -> LoadError:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        message = f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then {_LOG_IN}."
    elif isinstance(error, errors.RevisionNotFoundError):
        message = f"{name} has no revision {brief(revision)}. Give one of its branches, tags or commits."
    elif isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        message = (
            f"{name} is neither a folder nor a hub model that you can read. "
            f"Check the spelling; if it is private, {_LOG_IN}."
        )
    elif status == 429:
        message = f"The hub limits the rate of your requests for {name}. Try again later, or {_LOG_IN}."
    elif isinstance(error, errors.OfflineModeIsEnabled):
        message = f"{name} is not in the cache, and HF_HUB_OFFLINE is set. Unset it, or give a folder."
    elif isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        message = f"Cannot store {name} in the cache: {error.strerror}. Make room, or give another download_dir."
    else:
        message = (
            f"{name} is not in the cache, and the hub is out of reach ({first_line(error)}). "
            "Check the network, or give a folder."
        )
    return LoadError(message)
