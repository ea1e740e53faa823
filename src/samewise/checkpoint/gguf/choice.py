"""Which of a folder's or a repository's GGUF files a user means."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from samewise.checkpoint.files import ModelFiles
from samewise.errors import LoadError, brief

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE | re.ASCII)
_TAG = re.compile(r"(?:^|[-./_])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?\d\d|MXFP4\w*))\.gguf$", re.IGNORECASE | re.ASCII)
_MOST_LISTED = 30


def models_among(names: Iterable[str]) -> list[str]:
    """The first part of each model. Beside them may lie an image encoder, and a quantizer's statistics."""
    found = (name for name in names if name.lower().endswith(".gguf") and name == parts_of(name)[0])
    return sorted(name for name in found if not re.search("mmproj|imatrix", name, re.IGNORECASE))


def parts_of(name: str) -> list[str]:
    if not (match := _PART.search(name)):
        return [name]
    return [_PART.sub(f"-{part:05}-of-{match[2]}", name) for part in range(1, max(int(match[2]), 1) + 1)]


def choose(files: ModelFiles, tag: str | None, file: str | None) -> str:
    """`tag` is a quantization such as Q4_K_M, in any case."""
    if file in files.names:
        return str(file)
    if not (models := models_among(files.names)):
        raise files.missing("GGUF file")
    if file:
        raise LoadError(f"{files.name} has no file {brief(file)}. It has {_listed(models)}.")
    found = [name for name in models if not tag or _tag_of(name).lower() == tag.lower()]
    found = found or [name for name in models if _stem(name).lower().endswith(f"{tag}.gguf".lower())]
    if len(found) == 1:
        return found[0]
    tags = list(dict.fromkeys(filter(None, map(_tag_of, models))))
    if len(tags) < len(models):
        advice = f"Name one with the option `gguf_file`: {_listed(found or models)}."
    else:
        advice = f"Choose one, as in {files.name}:{'Q4_K_M' if 'Q4_K_M' in tags else tags[0]}. It has {_listed(tags)}."
    problem = f"{len(found)} GGUF models" if found else "no GGUF model"
    raise LoadError(f"{files.name} has {problem}{f' in {brief(tag)}' if tag else ''}. {advice}")


def _stem(name: str) -> str:
    return _PART.sub("", PurePosixPath(name).name)


def _tag_of(name: str) -> str:
    return match[1] if (match := _TAG.search(_stem(name))) else ""


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)
