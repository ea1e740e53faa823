"""From what the user typed to a model's files, or to the reason why that is not a model we can read."""

import os
import re
from pathlib import Path
from typing import Any

from samewise.checkpoint.files import Files
from samewise.checkpoint.stores import weight_files
from samewise.errors import InputError, LoadError, brief

_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_USE_ORIGINAL = "Use the transformers checkpoint that it was made from; samewise needs no conversion."


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Files:
    name = os.fspath(model) if isinstance(model, os.PathLike) else model
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise InputError(f"The model must be a hub id or a folder, not {brief(model)}.")
    path = os.path.expanduser(name)  # noqa: PTH111 (os.path, since pathlib raises on names that are too long)
    if os.path.isdir(path):  # noqa: PTH112
        if revision is not None:
            raise InputError(f"{name} is a folder, which has no revisions. Leave out `revision`.")
        return Files(name, Path(path))
    if name.lower().endswith(".gguf"):
        raise LoadError(f"{name} is a GGUF file. {_USE_ORIGINAL}")
    if os.path.exists(path):  # noqa: PTH110
        raise LoadError(f"{name} is a file. Give the folder that holds the model's config.json.")
    if isinstance(model, os.PathLike) or not _HUB_ID.fullmatch(name):
        raise LoadError(f"There is no folder {brief(name)}, and that is not a hub id such as google-t5/t5-small.")
    from samewise.checkpoint.hub import locate_on_hub

    return locate_on_hub(name, revision)


def read_config(files: Files) -> dict[str, Any]:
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
    raise files.missing(", and no ".join(["config.json", *absent_parts(files, files)]))


def absent_parts(files: Files, tokenizer_files: Files) -> list[str]:
    """The weights and the tokenizer, where they are missing."""
    weights = files.with_safetensors()
    absent = [name for name in weight_files(weights) if name not in weights.names]
    return [", ".join(absent)] * bool(absent) + ["tokenizer.json"] * (not has_tokenizer(tokenizer_files))


def has_tokenizer(files: Files) -> bool:
    return any(name in ("tokenizer.json", "vocab.json") or name.endswith((".model", ".spm")) for name in files.names)
