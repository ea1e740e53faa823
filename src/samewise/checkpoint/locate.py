"""From what the user typed to a model's files, or to the reason why that is not a model we can read."""

import logging
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from samewise.checkpoint.adapter import CONFIG, base_of, vocabulary_of
from samewise.checkpoint.files import ModelFiles
from samewise.checkpoint.stores import WEIGHT_FILES, weight_files
from samewise.errors import InputError, LoadError, brief
from samewise.settings.options import ModelOptions

_log = logging.getLogger("samewise")

_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_USE_ORIGINAL = "Use the transformers checkpoint that it was made from; samewise needs no conversion."


class Checkpoint:
    """The files that a model loads from: its own, and maybe an adapter's and another model's tokenizer."""

    def __init__(self, model: str | os.PathLike[str], options: ModelOptions) -> None:
        self._options = options
        self.files, self.adapter_files = _locate_with_adapter(model, options)
        self.config = _read_config(self.files)
        if self.adapter_files and (vocab_size := vocabulary_of(self.adapter_files)):
            self.config["vocab_size"] = vocab_size

    @cached_property
    def tokenizer_files(self) -> ModelFiles:
        name, revision = self._options.tokenizer, self._options.tokenizer_revision
        if name or revision:
            return locate(name or self.files.name, revision)
        # An adapter may come with tokens or a template of its own.
        return self.adapter_files if self.adapter_files and _has_tokenizer(self.adapter_files) else self.files

    def tokenizer_model_config(self) -> dict[str, Any]:
        """The config.json beside the tokenizer."""
        files = self.tokenizer_files
        # One error for all that is missing. What lacks only one part gets that part's own advice.
        if not _has_tokenizer(files) and len(absent := _absent_parts(self.files, files)) > 1:
            raise self.files.missing(", and no ".join(absent))
        return self.config if files is self.files else files.read_json("config.json") or {}

    def fingerprint(self) -> str:
        """The revisions of all its parts."""
        parts = dict.fromkeys([self.files, self.tokenizer_files, self.adapter_files])
        return "+".join(files.fingerprint() for files in parts if files)


def _locate_with_adapter(model: str | os.PathLike[str], options: ModelOptions) -> tuple[ModelFiles, ModelFiles | None]:
    files = locate(model, options.revision)
    has_weights = any(name.startswith(WEIGHT_FILES) for name in files.names)
    if CONFIG not in files.names or ("config.json" in files.names and has_weights):
        if CONFIG in files.names and not options.adapter:
            _log.warning(
                "%s holds a whole model, so its adapter is not applied. To apply it, name it as `adapter`.", files.name
            )
        return files, locate(options.adapter) if options.adapter else None
    if options.adapter:
        raise InputError(f"{files.name} is an adapter already. Give a whole model, or leave out `adapter`.")
    base, revision = base_of(files)
    try:
        return locate(base, revision), files
    except LoadError as error:
        advice = "Or give the base as the model, and this as `adapter`."
        raise LoadError(f"The adapter {files.name} is for {brief(base)}. {error} {advice}") from error


def locate(model: str | os.PathLike[str], revision: str | None = None) -> ModelFiles:
    name = os.fspath(model) if isinstance(model, os.PathLike) else model
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise InputError(f"The model must be a hub id or a folder, not {brief(model)}.")
    path = os.path.expanduser(name)  # noqa: PTH111 (os.path, since pathlib raises on names that are too long)
    if os.path.isdir(path):  # noqa: PTH112
        if revision is not None:
            raise InputError(f"{name} is a folder, which has no revisions. Leave out `revision`.")
        return ModelFiles(name, Path(path))
    if name.lower().endswith(".gguf"):
        raise LoadError(f"{name} is a GGUF file. {_USE_ORIGINAL}")
    if os.path.exists(path):  # noqa: PTH110
        raise LoadError(f"{name} is a file. Give the folder that holds the model's config.json.")
    if isinstance(model, os.PathLike) or not _HUB_ID.fullmatch(name):
        raise LoadError(f"There is no folder {brief(name)}, and that is not a hub id such as google-t5/t5-small.")
    from samewise.checkpoint.hub import locate_on_hub

    return locate_on_hub(name, revision)


def _read_config(files: ModelFiles) -> dict[str, Any]:
    if not any(name.endswith((".safetensors", ".safetensors.index.json")) for name in files.names):
        if "model.bin" in files.names:
            raise LoadError(f"{files.name} is a CTranslate2 model. {_USE_ORIGINAL}")
        if any(name.lower().endswith(".gguf") for name in files.names):
            raise LoadError(f"{files.name} is a GGUF model. {_USE_ORIGINAL}")
    config = files.read_json("config.json")
    if config is not None:
        return config
    steps = [int(match[1]) for name in files.names if (match := re.match(r"checkpoint-(\d+)(/|$)", name))]
    if steps:
        latest = Path(files.name, f"checkpoint-{max(steps)}")
        raise LoadError(f"{files.name} holds only training checkpoints. Give one of them, such as {latest}.")
    raise files.missing(", and no ".join(["config.json", *_absent_parts(files, files)]))


def _absent_parts(files: ModelFiles, tokenizer_files: ModelFiles) -> list[str]:
    """The weights and the tokenizer, where they are missing."""
    weights = files.with_safetensors()
    absent = [name for name in weight_files(weights) if name not in weights.names]
    return [", ".join(absent)] * bool(absent) + ["tokenizer.json"] * (not _has_tokenizer(tokenizer_files))


def _has_tokenizer(files: ModelFiles) -> bool:
    return any(name in ("tokenizer.json", "vocab.json") or name.endswith((".model", ".spm")) for name in files.names)
