"""A GGUF model, seen as a folder with transformers' files of settings."""

import copy
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from samewise.checkpoint.files import ModelFiles
from samewise.checkpoint.gguf.architectures import ROPE_DIVISORS, Description, translate, with_divisors
from samewise.checkpoint.gguf.choice import parts_of
from samewise.checkpoint.gguf.header import GgufHeader, UnsupportedError, read_header
from samewise.checkpoint.gguf.store import GgufStore, Place
from samewise.checkpoint.gguf.vocabulary import Vocabulary
from samewise.errors import LoadError, SamewiseError

_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json")
_MOST_DIVISORS = 1 << 11


class GgufFiles(ModelFiles):
    """`file` is one of `container`'s. If it is a part of a split model, the other parts are read too."""

    def __init__(self, name: str, container: ModelFiles, file: str) -> None:
        super().__init__(name, Path(container.location), _SETTINGS)
        self._container, self._parts = container, parts_of(file)
        if absent := [part for part in self._parts if part not in container.names]:
            raise container.missing(f"{absent[0]}, which is one of the model's {len(self._parts)} parts")
        headers = {part: self._read_header(part) for part in self._parts}
        metadata = headers[self._parts[0]].metadata
        places = {key: Place(part, entry) for part in headers for key, entry in headers[part].tensors.items()}
        with self.reading(self._parts[0]):
            _check_parts(metadata, len(headers), sum(len(header.tensors) for header in headers.values()), len(places))
            description = Description(metadata, {key: place.entry for key, place in places.items()})
            config, names = translate(name, description)
            self.vocabulary = Vocabulary(metadata)
            if len(self.vocabulary.tokens) and self.vocabulary.size > config["vocab_size"]:
                raise ValueError(f"it has {self.vocabulary.size} tokens, but embeddings for {config['vocab_size']}")
            self._places = {theirs: places[own] for theirs, own in names.items()}
            if ROPE_DIVISORS in places:
                config = with_divisors(config, self._read_divisors(places[ROPE_DIVISORS]))
            generation = self.vocabulary.generation_config()
            generation |= {key: config[key] for key in ("decoder_start_token_id",) if key in config}
            config |= {key: generation.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
            self._settings = dict(zip(_SETTINGS, (config, generation, self.vocabulary.tokenizer_config()), strict=True))

    def read_json(self, file: str) -> dict[str, Any] | None:
        return copy.deepcopy(self._settings.get(file))

    def source_of(self, file: str) -> str:
        return "header" if file == "config.json" else PurePosixPath(self._parts[0]).name

    def fingerprint(self) -> str:
        return self._container.fingerprint_of(self._parts)

    def open_store(self) -> GgufStore:
        return GgufStore(self.name, self._container, self._places, self._settings["config.json"])

    def damaged(self, file: str, error: BaseException) -> LoadError:
        return self._container.damaged(file if file in self._parts else self._parts[0], error)

    @contextmanager
    def reading(self, file: str) -> Iterator[None]:
        with super().reading(file):
            try:
                yield
            except UnsupportedError as error:
                raise LoadError(f"{self.name} {error}") from error
            except OSError as error:
                if isinstance(error, SamewiseError):
                    raise
                raise LoadError(f"Cannot read {self.name}: {error.strerror}.") from error

    def _read_header(self, part: str) -> GgufHeader:
        with self.reading(part):
            return read_header(self._container.path(part))

    def _read_divisors(self, place: Place) -> list[float]:
        if len(place.entry.shape) != 1 or place.entry.shape[0] > _MOST_DIVISORS:
            raise ValueError(f"its {ROPE_DIVISORS} has the shape {list(place.entry.shape)}")
        with closing(GgufStore(self.name, self._container, {ROPE_DIVISORS: place}, {})) as store:
            return [float(divisor) for divisor in store.read(ROPE_DIVISORS)]


def _check_parts(metadata: dict[str, Any], parts: int, tensors: int, distinct: int) -> None:
    stated = metadata.get("split.count")
    if isinstance(stated, int) and max(stated, 1) != parts:
        raise UnsupportedError(
            f"is a part of a model in {stated} files. Keep them in one folder, under the names that they came with, "
            f"such as model-00001-of-{stated:05}.gguf."
        )
    if distinct != tensors or metadata.get("split.tensors.count", tensors) != tensors:
        raise ValueError("its parts are not those of one model")
