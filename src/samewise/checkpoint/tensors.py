"""A checkpoint's tensors, read one at a time so that no file stays mapped."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from samewise.checkpoint.files import Files
from samewise.errors import LoadError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_TYPES = {"F64": "float32", "F32": "float32", "BF16": "bfloat16", "F16": "float16"}


def numpy_type(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401 (teaches NumPy the type, which takes half a second)
    return np.dtype(name)


class _Entry(NamedTuple):
    file: str
    key: str
    shape: tuple[int, ...]
    dtype: str


class Tensors:
    """Names lose `prefix`, which a checkpoint has or lacks depending on the class that saved it."""

    def __init__(self, files: Files, prefix: str = "") -> None:
        self._files, self.prefix = files, prefix
        self._paths: dict[str, Path] = {file: files.path(file) for file in _weight_files(files)}
        self._entries: dict[str, _Entry] = {}
        self._same: dict[frozenset[str], bool] = {}
        for file in self._paths:
            with self._open(file) as reader:
                for key in reader.keys():  # noqa: SIM118 (the reader is not iterable)
                    view = reader.get_slice(key)
                    self._entries[key.removeprefix(prefix)] = _Entry(
                        file, key, tuple(view.get_shape()), view.get_dtype()
                    )

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def read_all(self) -> dict[str, NDArray[Any]]:
        """A tensor that does not hold floats gets only its shape."""
        return {
            name: self.read(name, entry.shape) if entry.dtype in _TYPES else np.broadcast_to(np.int8(0), entry.shape)
            for name, entry in self._entries.items()
        }

    def find(self, names: Sequence[str]) -> str:
        """The first of these tied names that is stored. Stored copies of one tensor all give the same name."""
        stored = [name for name in names if name in self._entries]
        if not stored:
            return names[0]
        return min(name for name in stored if name == stored[0] or self._are_same(name, stored[0]))

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """As float32, bfloat16 or float16."""
        model = self._files.name
        if name not in self._entries:
            raise LoadError(
                f"{model} lacks the tensor {name}, which its config.json calls for. "
                "Save the whole generating model, with its own config."
            )
        entry = self._entries[name]
        if entry.shape != shape:
            raise LoadError(
                f"The tensor {entry.key} of {model} has shape {list(entry.shape)}, but its config.json calls for "
                f"{list(shape)}. Use the config.json that was saved with these weights."
            )
        if entry.dtype not in _TYPES:
            raise LoadError(f"The tensor {entry.key} of {model} has type {entry.dtype}. Use an unquantized checkpoint.")
        wanted = numpy_type(_TYPES[entry.dtype])
        with self._open(entry.file) as reader:
            array: NDArray[Any] = reader.get_tensor(entry.key)
        return array.astype(wanted, copy=False)

    def _are_same(self, first: str, second: str) -> bool:
        pair, a, b = frozenset((first, second)), self._entries[first], self._entries[second]
        if pair not in self._same:
            self._same[pair] = (a.shape, a.dtype) == (b.shape, b.dtype) and np.array_equal(
                self.read(first, a.shape), self.read(second, b.shape)
            )
        return self._same[pair]

    def _open(self, file: str) -> Any:
        try:
            return safe_open(self._paths[file], framework="numpy", backend="pread")
        except (SafetensorError, OSError) as error:
            raise self._files.damaged(file, error) from error


def _weight_files(files: Files) -> list[str]:
    if _SINGLE in files.names:
        return [_SINGLE]
    index = files.read_json(_INDEX)
    if index is None:
        if any(name.startswith("pytorch_model") for name in files.names):
            raise LoadError(
                f"{files.name} has only pickled weights (pytorch_model.bin), which samewise does not read. "
                "Load it in transformers and call save_pretrained() to get safetensors."
            )
        raise files.missing(_SINGLE)
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(file, str) for file in shards.values()):
        raise files.damaged(_INDEX, ValueError("no weight_map"))
    return sorted(set(shards.values()))
