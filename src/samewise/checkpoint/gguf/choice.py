"""Which of a folder's or a repository's GGUF files a user means."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from samewise.checkpoint.files import ModelFiles
from samewise.errors import LoadError, brief, some

ANY_GGUF = "*.[gG][gG][uU][fF]"

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE | re.ASCII)
_TAG = re.compile(r"(?:^|[-./_])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?\d\d|MXFP4\w*))\.gguf$", re.IGNORECASE | re.ASCII)
# An image encoder, a quantizer's statistics, and what macOS leaves beside a file.
_NO_MODEL = re.compile(r"mmproj|^imatrix|imatrix\.gguf$|^\._", re.IGNORECASE)
_MOST_LISTED = 30


def in_subfolders(folder: Path) -> set[str]:
    """As the hub lists them. A large model has a subfolder for each quantization's parts."""
    return {path.relative_to(folder).as_posix() for path in folder.glob(f"*/{ANY_GGUF}")}


def models_among(names: Iterable[str]) -> list[str]:
    """The first part of each model."""
    found = (name for name in names if name.lower().endswith(".gguf") and name == parts_of(name)[0])
    return sorted(name for name in found if not _NO_MODEL.search(PurePosixPath(name).name))


def parts_of(name: str) -> list[str]:
    if not (match := _PART.search(name)):
        return [name]
    return [_PART.sub(f"-{part:05}-of-{match[2]}", name) for part in range(1, max(int(match[2]), 1) + 1)]


def choose(files: ModelFiles, tag: str | None, file: str | None) -> str:
    """`tag` is a quantization such as Q4_K_M, in any case."""
    if file in files.names:
        return str(file)
    models = models_among(files.names)
    found = [name for name in models if not tag or _tag_of(name).lower() == tag.lower()]
    ending = re.compile(rf"(^|[-._]){re.escape(tag or '')}\.gguf$", re.IGNORECASE)
    found = [] if file else found or [name for name in models if ending.search(_stem(name))]
    if len(found) == 1:
        return found[0]
    if not (found or files.lists_all):
        raise files.missing(f"GGUF file {brief(file or tag)}")
    if not models:
        raise LoadError(f"{files.name} has no GGUF file. Leave out the tag or `gguf_file`, or name another model.")
    if file:
        raise LoadError(f"{files.name} has no file {brief(file)}. It has {some(models, _MOST_LISTED)}.")
    tags = list(dict.fromkeys(filter(None, map(_tag_of, models))))
    if len(tags) < len(models):
        advice = f"Name one with the option `gguf_file`: {some(found or models, _MOST_LISTED)}."
    else:
        example = "Q4_K_M" if "Q4_K_M" in tags else tags[0]
        advice = f"Choose one, as in {files.name}:{example}. It has {some(tags, _MOST_LISTED)}."
    problem = f"{len(found)} GGUF models" if found else "no GGUF model"
    raise LoadError(f"{files.name} has {problem}{f' in {brief(tag)}' if tag else ''}. {advice}")


def _stem(name: str) -> str:
    return _PART.sub("", PurePosixPath(name).name)


def _tag_of(name: str) -> str:
    return match[1] if (match := _TAG.search(_stem(name))) else ""
