"""From what the user typed to a model's files, or to the reason why that is not a model we can read."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from samewise.checkpoint.adapter import ADAPTER_FILES, Adapter, vocabulary_of
from samewise.checkpoint.adapter_config import CONFIG, read_adapter_config
from samewise.checkpoint.files import ModelFiles
from samewise.checkpoint.gguf import choice
from samewise.checkpoint.gguf.files import GgufFiles
from samewise.checkpoint.gguf.header import MAGIC
from samewise.checkpoint.held import HeldFiles
from samewise.checkpoint.schemes import Scheme, read_scheme
from samewise.checkpoint.stores import WEIGHT_FILES, weight_files
from samewise.checkpoint.tensors import quantized_format
from samewise.errors import InputError, LoadError, Notice, brief
from samewise.settings.options import ModelOptions

_log = logging.getLogger("samewise")

_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_TAGGED = re.compile(r"(.+):([\w.-]{2,64})", re.ASCII)
_CLASSES_WITHOUT_FILES = ("ByT5Tokenizer", "CanineTokenizer", "PerceiverTokenizer")  # Their tokens are characters.
_TOKENIZER_SETTINGS = {"tokenizer_config.json", "chat_template.jinja", "added_tokens.json"}


class Checkpoint:
    """The files that a model loads from: its own, and maybe an adapter's and another model's tokenizer."""

    def __init__(self, model: str | os.PathLike[str] | HeldFiles, options: ModelOptions) -> None:
        self._options = options
        self._cache_dir = _cache_dir(options.download_dir)
        self.files, self.adapter_files = _locate_with_adapter(model, options, self._cache_dir)
        self.config = _read_config(self.files)
        self.quantized_format = quantized_format(self.files)
        text_config = inner if isinstance(inner := self.config.get("text_config"), dict) else self.config
        base_size = text_config.get("vocab_size")
        self.adapter_vocab_size = vocabulary_of(self.adapter_files, base_size) if self.adapter_files else None
        """The model is resized to it, as it was for the training."""
        if self.adapter_vocab_size:
            text_config["vocab_size"] = self.adapter_vocab_size
            if self.adapter_vocab_size != base_size and self.tokenizer_files is self.files:
                _log.warning(
                    "The adapter was trained with %d tokens, not the %s of %s, but has no tokenizer. "
                    "If tokens were added, name that tokenizer with the option `tokenizer`.",
                    *(self.adapter_vocab_size, base_size, self.files.name),
                )
        if options.trust_remote_code:
            self._warn_of_own_code()

    @property
    def scheme(self) -> Scheme | None:
        """That of quantized safetensors. Raises UnknownSchemeError."""
        return read_scheme(self.files.name, self.config)

    @cached_property
    def tokenizer_files(self) -> ModelFiles:
        name, revision = self._options.tokenizer, self._options.tokenizer_revision
        if name or revision:
            return locate(name or self.files.name, revision, self._cache_dir, _has_tokenizer)
        # An adapter may come with tokens or a template of its own.
        return self.adapter_files if self.adapter_files and _has_tokenizer(self.adapter_files) else self.files

    def tokenizer_model_config(self) -> dict[str, Any]:
        """The config.json beside the tokenizer."""
        files = self.tokenizer_files
        # One error for all that is missing. What lacks only one part gets that part's own advice.
        if not _has_tokenizer(files) and len(absent := _absent_parts(self.files, files)) > 1:
            raise self.files.missing(", and no ".join(absent))
        return self.config if files is self.files else files.read_json("config.json") or {}

    def open_adapter(self, prefix: str, ties: Sequence[str]) -> Adapter | None:
        return Adapter(self.adapter_files, prefix, ties, self.adapter_vocab_size) if self.adapter_files else None

    def locate_adapter(self, name: str) -> ModelFiles:
        """One that a request names."""
        return _locate_adapter(name, self._cache_dir)

    def fingerprint(self) -> str:
        """The revisions of all its parts."""
        parts = dict.fromkeys([self.files, self.tokenizer_files, self.adapter_files])
        return "+".join(files.fingerprint() for files in parts if files)

    def unapplied(self) -> Iterator[Notice]:
        """The files that lie there and would change the answers, but are passed over."""
        model, adapter, options = self.files, self.adapter_files, self._options
        if adapter and Path(adapter.location).resolve() == Path(model.location).resolve():
            return
        if CONFIG in model.names:
            text = (
                f"{model.name} holds a whole model, so its adapter is not applied. To apply it, name it as `adapter`."
            )
            yield Notice("not_applied", text)
        if not adapter:
            return
        is_chosen = options.tokenizer or options.chat_template or self.tokenizer_files is adapter
        if not is_chosen and (unread := sorted(adapter.names & _TOKENIZER_SETTINGS)):
            yield Notice(
                "not_applied",
                f"The adapter {adapter.name} has no vocabulary, so its {', '.join(unread)} is not applied. "
                "Call the tokenizer's save_pretrained() on that folder.",
            )
        own = _generation_settings(adapter) if options.generation_config == "auto" else {}
        if own and own != _generation_settings(model):
            yield Notice(
                "not_applied",
                f"As in PEFT, the generation_config.json of the adapter {adapter.name} is not applied. "
                "To apply it, name that file as `generation_config`.",
            )

    def _warn_of_own_code(self) -> None:
        for files, file in ((self.files, "config.json"), (self.tokenizer_files, "tokenizer_config.json")):
            if (files.read_json(file) or {}).get("auto_map"):
                _log.warning(
                    "The %s of %s names code of its own, which samewise does not run, even with trust_remote_code.",
                    *(file, files.name),
                )


def _cache_dir(download_dir: str | None) -> str | None:
    if download_dir is None:
        return None
    path = os.path.abspath(os.path.expanduser(download_dir)) if download_dir.isprintable() else ""  # noqa: PTH100, PTH111
    if not download_dir.strip() or not path or os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"download_dir is {brief(download_dir)}, but must be a folder.")
    return path


def _locate_with_adapter(
    model: str | os.PathLike[str] | HeldFiles, options: ModelOptions, cache_dir: str | None
) -> tuple[ModelFiles, ModelFiles | None]:
    if isinstance(model, HeldFiles):
        return model, None
    files = locate(model, options.revision, cache_dir, gguf_file=options.gguf_file)
    if CONFIG not in files.names or ("config.json" in files.names and _has_weights(files)):
        return files, _locate_adapter(options.adapter, cache_dir) if options.adapter else None
    if options.adapter:
        raise InputError(f"{files.name} is an adapter already. Give a whole model, or leave out `adapter`.")
    config = read_adapter_config(files)
    if not (base := config.base_model_name_or_path):
        raise LoadError(f"The adapter {files.name} names no base model. Give that as the model, and this as `adapter`.")
    try:
        return locate(base, config.revision, cache_dir), files
    except LoadError as error:
        advice = "Or give the base as the model, and this as `adapter`."
        raise LoadError(f"The adapter {files.name} is for {brief(base)}. {error} {advice}") from error


def _locate_adapter(name: str, cache_dir: str | None) -> ModelFiles:
    if name.lower().endswith(".gguf"):
        raise LoadError(f"samewise reads no GGUF adapters, such as {name}. Give PEFT's own folder.")
    files = locate(name, None, cache_dir)
    if CONFIG not in files.names:
        _refuse_parent_folder(files, CONFIG)
    return files


def locate(
    model: str | os.PathLike[str],
    revision: str | None = None,
    cache_dir: str | None = None,
    is_enough: Callable[[ModelFiles], bool] | None = None,
    gguf_file: str | None = None,
) -> ModelFiles:
    """`is_enough` says whether the files hold what is wanted of them. By default, that is the weights."""
    name = os.fspath(model) if isinstance(model, os.PathLike) else model
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise InputError(f"The model must be a hub id, a folder or a GGUF file, not {brief(model)}.")
    # os.path, since pathlib raises on names that are too long.
    path, place, tag = os.path.expanduser(name), name, None  # noqa: PTH111
    if not os.path.exists(path) and (match := _TAGGED.fullmatch(name)):  # noqa: PTH110
        place, tag = match.groups()
        path = os.path.expanduser(place)  # noqa: PTH111
    if os.path.exists(path) and revision is not None:  # noqa: PTH110
        kind = "folder" if os.path.isdir(path) else "file"  # noqa: PTH112
        raise InputError(f"{place} is a {kind}, which has no revisions. Leave out `revision`.")
    is_file = os.path.exists(path) and not os.path.isdir(path)  # noqa: PTH110, PTH112
    if is_file + bool(tag) + bool(gguf_file) > 1:
        raise InputError(f"{name} names its GGUF file twice. Give a file, or a tag after a colon, or `gguf_file`.")
    if is_file:
        return _open_file(name, Path(path))
    if gguf_file and os.path.isdir(path) and os.path.isfile(inner := Path(path, gguf_file)):  # noqa: PTH112, PTH113
        return _open_file(str(Path(name, gguf_file)), inner)

    def wants_gguf(files: ModelFiles) -> bool:
        has_other = CONFIG in files.names or _has_weights(files) or (is_enough and is_enough(files))
        return bool(tag or gguf_file or (choice.models_among(files.names) and not has_other))

    def is_complete(files: ModelFiles) -> bool:
        with suppress(LoadError):
            if wants_gguf(files):
                return files.names.issuperset(choice.parts_of(choice.choose(files, tag, gguf_file)))
            return (is_enough or _has_all_weights)(files)
        return False

    if os.path.isdir(path):  # noqa: PTH112
        files = ModelFiles(place, Path(path))
        files.names |= choice.in_subfolders(Path(path)) if tag else set()
    else:
        _check_hub_id(place, is_path=isinstance(model, os.PathLike))
        from samewise.checkpoint.hub import locate_on_hub

        files = locate_on_hub(place, revision, cache_dir, is_complete)
    return GgufFiles(name, files, choice.choose(files, tag, gguf_file)) if wants_gguf(files) else files


def _check_hub_id(name: str, *, is_path: bool) -> None:
    if name.lower().endswith(".gguf"):
        raise LoadError(
            f"There is no file {brief(name)}. For one on the hub, give its repository, and the file as `gguf_file`."
        )
    if is_path or not _HUB_ID.fullmatch(name):
        raise LoadError(f"There is no folder {brief(name)}, and that is not a hub id such as google-t5/t5-small.")


def _open_file(name: str, path: Path) -> GgufFiles:
    """Ollama keeps its GGUF files under their hashes, with no suffix."""
    is_gguf = path.is_file() and path.suffix.lower() == ".gguf"
    with suppress(OSError):
        is_gguf = is_gguf or (path.is_file() and np.fromfile(path, "S4", 1).tobytes() == MAGIC)
    if not is_gguf:
        raise LoadError(f"{name} is a file, but not a GGUF one. Give the folder that holds the model's config.json.")
    present = [part for part in choice.parts_of(path.name) if path.with_name(part).exists()]
    return GgufFiles(name, ModelFiles(str(Path(name).parent), path.parent, present), path.name)


def _has_weights(files: ModelFiles) -> bool:
    return any(name.startswith(WEIGHT_FILES) for name in files.names)


def _read_config(files: ModelFiles) -> dict[str, Any]:
    has_safetensors = any(name.endswith((".safetensors", ".safetensors.index.json")) for name in files.names)
    if "model.bin" in files.names and not has_safetensors:
        raise LoadError(
            f"{files.name} is a CTranslate2 model. "
            "Use the transformers checkpoint that it was made from; samewise needs no conversion."
        )
    config = files.read_json("config.json")
    if config is not None:
        if not config.get("model_type") and not config.get("architectures"):
            raise LoadError(f"The config.json of {files.name} has neither model_type nor architectures. Add one.")
        return config
    _refuse_parent_folder(files, "config.json", CONFIG)
    raise files.missing(", and no ".join(["config.json", *_absent_parts(files, files)]))


def _refuse_parent_folder(files: ModelFiles, *configs: str) -> None:
    """A trainer saves each checkpoint into a subfolder, and PEFT each adapter that has a name."""
    steps = [int(match[1]) for name in files.names if (match := re.match(r"checkpoint-(\d+)(/|$)", name))]
    if steps:
        latest = Path(files.name, f"checkpoint-{max(steps)}")
        raise LoadError(f"{files.name} holds only training checkpoints. Give one of them, such as {latest}.")
    is_local = os.path.isdir(os.path.expanduser(files.name))  # noqa: PTH111, PTH112
    if is_local:
        found = [name for name in files.names if any(os.path.isfile(files.path(name) / each) for each in configs)]  # noqa: PTH113
    else:
        found = [name.rpartition("/")[0] for name in files.names if name.rpartition("/")[2] in configs]
    if found:
        fix = (
            f"Give one, such as {Path(files.name, min(found))}."
            if is_local
            else "Get it with `hf download`, and give one of those."
        )
        raise LoadError(f"{files.name} has no {configs[0]}, but has the subfolders {brief(sorted(found))}. {fix}")


def _has_all_weights(files: ModelFiles) -> bool:
    with suppress(LoadError):
        weights = files.with_safetensors()
        return not files.names.isdisjoint(ADAPTER_FILES) or weights.names.issuperset(weight_files(weights))
    return False


def _absent_parts(files: ModelFiles, tokenizer_files: ModelFiles) -> list[str]:
    """The weights and the tokenizer, where they are missing."""
    weights = files.with_safetensors()
    absent = [name for name in weight_files(weights) if name not in weights.names]
    return [", ".join(absent)] * bool(absent) + ["tokenizer.json"] * (not _has_tokenizer(tokenizer_files))


def _generation_settings(files: ModelFiles) -> dict[str, Any]:
    content = files.read_json("generation_config.json") or {}
    return {key: value for key, value in content.items() if key not in ("transformers_version", "_from_model_config")}


def _has_tokenizer(files: ModelFiles) -> bool:
    vocabularies = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json")
    if isinstance(files, GgufFiles) or any(
        name in vocabularies or name.endswith((".model", ".spm")) for name in files.names
    ):
        return True
    return (files.read_json("tokenizer_config.json") or {}).get("tokenizer_class") in _CLASSES_WITHOUT_FILES
