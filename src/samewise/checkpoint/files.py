"""A model's files, and the reading of its small ones."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from samewise.errors import InputError, LoadError, SamewiseError, brief, first_line

MAX_SETTINGS_BYTES = 32 << 20

_MODEL_FILE = re.compile(
    r"(model|pytorch_model|adapter_model).*\.(safetensors|bin|json)|.*\.(model|spm|jinja)|merges\.txt"
    r"|(|adapter_|generation_|tokenizer_)config\.json|(tokenizer|special_tokens_map|added_tokens|(target_)?vocab)\.json"
)


class ModelFiles:
    """The files of one model, in a folder. `name` is what the user called it."""

    lists_all = True
    """Unless it is a cache, which has only what was downloaded."""

    def __init__(self, name: str, folder: Path, names: Collection[str] | None = None) -> None:
        self.name = name
        # How transformers finds the same files.
        self.location = str(folder)
        self.revision: str | None = None
        self.cache_dir: str | None = None
        self._folder = folder
        try:
            self.names = frozenset(
                [path.name for path in folder.iterdir() if path.exists()] if names is None else names
            )
        except OSError as error:
            raise LoadError(f"Cannot read the folder {name}: {error.strerror}.") from error

    def path(self, file: str) -> Path:
        if file not in self.names:
            raise self.missing(file)
        return self._folder / file

    def with_safetensors(self) -> "ModelFiles":
        """The same weights as safetensors, if they can be had."""
        return self

    def fingerprint(self) -> str:
        """Changes with any file that decides the model's answers."""
        return self.fingerprint_of(sorted(filter(_MODEL_FILE.fullmatch, self.names)))

    def fingerprint_of(self, names: Sequence[str]) -> str:
        total = hashlib.sha256()
        for name in names:
            with self.path(name).open("rb") as file:
                total.update(name.encode(errors="replace") + hashlib.file_digest(file, "sha256").digest())
        return f"sha256:{total.hexdigest()[:40]}"

    def source_of(self, file: str) -> str:
        """Where that file's settings are stored, for a message."""
        return file

    def missing(self, what: str) -> LoadError:
        return LoadError(f"{self.name} has no {what}. Copy or download the whole model again.")

    def damaged(self, file: str, error: BaseException) -> LoadError:
        return LoadError(
            f"{file} in {self.name} is cut off or damaged ({first_line(error)}). "
            f"Delete {self._folder / file} and copy or download it again."
        )

    @contextmanager
    def reading(self, file: str) -> Iterator[None]:
        """Around another library's reader, which may raise anything. A panic in Rust is not even an Exception."""
        try:
            yield
        except (SamewiseError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:
            raise self.damaged(file, error) from error

    def read_json(self, file: str) -> dict[str, Any] | None:
        """None if there is no such file."""
        return read_json(self.path(file)) if file in self.names else None


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_SETTINGS_BYTES:
            raise LoadError(f"{path} is larger than {MAX_SETTINGS_BYTES >> 20} MB, the limit for a file of settings.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise LoadError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except LoadError:
        raise
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid JSON ({first_line(error)}). Mend it, or get the file again.") from error
    if not isinstance(content, dict):
        raise LoadError(f"{path} must hold a JSON object. Mend it, or get the file again.")
    return content


def read_template(given: object) -> str:
    """A Jinja template, or its file."""
    if isinstance(given, str) and "{" in given:
        return given
    if not isinstance(given, str | os.PathLike) or not os.path.isfile(given):  # noqa: PTH113 (pathlib raises on long names)
        raise InputError(f"chat_template is {brief(given)}, which is neither a file nor a Jinja template.")
    return read_text(Path(given))
