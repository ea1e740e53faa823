"""Models on the Hugging Face hub, through its cache."""

import logging
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants, errors, utils

from samewise.checkpoint.files import ModelFiles
from samewise.checkpoint.stores import WEIGHT_FILES
from samewise.errors import LoadError, brief, first_line

_log = logging.getLogger("samewise")

_GENERATION = "generation_config.json"
_FIRST_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "adapter_config.json")
_CONVERTER, _CONVERSIONS_TRIED = "SFconvertbot", 5
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class _HubFiles(ModelFiles):
    """One commit of a repository. Each file is downloaded on first use, with the hub's progress bar."""

    def __init__(self, name: str, revision: str | None, commit: str, names: list[str]) -> None:
        super().__init__(name, Path(), names)
        self.location, self.revision, self._commit = name, revision, commit

    def path(self, file: str) -> Path:
        if file not in self.names:
            raise self.missing(file)
        # Asking by the revision's name once is what lets the cache resolve that name offline.
        cached = _cached_folder(self.name, self.revision, file)
        by_name = file in _FIRST_FILES and (cached is None or cached.name != self._commit)
        try:
            path = huggingface_hub.hf_hub_download(self.name, file, revision=self.revision if by_name else self._commit)
        except Exception as error:  # The transfer libraries have error types of their own.
            raise _explain(self.name, self.revision, error) from error
        self._folder = Path(path).parent
        return Path(path)

    def fingerprint(self) -> str:
        return self._commit

    def read_json(self, file: str) -> dict[str, Any] | None:
        if file == _GENERATION and file not in self.names and not _is_known(self.name, self._commit, file):
            with suppress(Exception):  # The cache notes that there is none.
                huggingface_hub.hf_hub_download(self.name, file, revision=self._commit)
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
                    files = locate_on_hub(self.name, commits[0].commit_id)
                    if _has_safetensors(files):
                        _conversion_note(self.name, self._commit).write_text(commits[0].commit_id)
                        return files
        except Exception as error:  # The pickle may still do.
            _log.info("Found no safetensors conversion of %s: %s", self.name, first_line(error))
        return self

    def missing(self, what: str) -> LoadError:
        return LoadError(f"{self.name} has no {what} on the hub. Choose another model or revision.")


class _CachedFiles(ModelFiles):
    def fingerprint(self) -> str:
        """A snapshot's folder is named after its commit."""
        return self._folder.name

    def read_json(self, file: str) -> dict[str, Any] | None:
        if file == _GENERATION and not _is_known(self.name, self._folder.name, file):
            _log.warning(
                "The cache has no %s for %s. If the hub has one, answers differ. Load it online.", file, self.name
            )
        return super().read_json(file)

    def with_safetensors(self) -> ModelFiles:
        with suppress(OSError):
            if not _has_safetensors(self):
                converted = _CachedFiles(
                    self.name, self._folder.with_name(_conversion_note(self.name, self._folder.name).read_text())
                )
                return converted if _has_safetensors(converted) else self
        return self

    def missing(self, what: str) -> LoadError:
        return LoadError(f"The cache has no {what} for {self.name}, and the hub is out of reach. Load it once online.")


def locate_on_hub(name: str, revision: str | None) -> ModelFiles:
    try:
        info = _look_up(name, revision)
    except errors.HFValidationError as error:
        raise LoadError(f"There is no folder {brief(name)}, and that is not a valid hub id.") from error
    except Exception as error:  # The HTTP library's error types differ between the hub's versions.
        folder = next(filter(None, (_cached_folder(name, revision, file) for file in _FIRST_FILES)), None)
        if folder is None:
            raise _explain(name, revision, error) from error
        _log.info("Using the cached copy of %s: %s", name, first_line(error))
        return _CachedFiles(name, folder)
    names = [file["rfilename"] for file in info.get("siblings") or []]
    return _HubFiles(name, revision, info.get("sha") or revision or "main", names)


def _look_up(name: str, revision: str | None) -> Any:
    """What `model_info` asks, with the retries that it lacks. Without a network, the cache is asked at once."""
    utils.validate_repo_id(name)
    url = f"{constants.ENDPOINT}/api/models/{name}" + (f"/revision/{quote(revision, safe='')}" if revision else "")
    headers, timeout = utils.build_hf_headers(), constants.HF_HUB_ETAG_TIMEOUT
    # The library waits out a rate limit, which may take minutes. That is not worth it if the cache has the weights.
    has_copy = any(_cached_folder(name, revision, file + end) for file in WEIGHT_FILES for end in ("", ".index.json"))
    retries = 0 if has_copy else 3
    response = utils.http_backoff(
        "GET", url, max_retries=retries, retry_on_exceptions=(), headers=headers, timeout=timeout
    )
    utils.hf_raise_for_status(response)
    return response.json()


def _is_known(name: str, commit: str, file: str) -> bool:
    """Whether the cache has the file, or knows that there is none."""
    return huggingface_hub.try_to_load_from_cache(name, file, revision=commit) is not None


def _has_safetensors(files: ModelFiles) -> bool:
    return not files.names.isdisjoint(("model.safetensors", "model.safetensors.index.json"))


def _conversion_note(name: str, commit: str) -> Path:
    """Holds the commit of a conversion that was found, for use offline."""
    return Path(huggingface_hub.cached_assets_path("samewise", name, "conversions"), commit)


def _cached_folder(name: str, revision: str | None, file: str) -> Path | None:
    path = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
    return Path(path).parent if isinstance(path, str) else None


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
        message = f"Cannot store {name} in the cache: {error.strerror}. Make room, or set HF_HOME to another folder."
    else:
        message = (
            f"{name} is not in the cache, and the hub is out of reach ({first_line(error)}). "
            "Check the network, or give a folder."
        )
    return LoadError(message)
