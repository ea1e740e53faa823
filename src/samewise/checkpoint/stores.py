"""The two kinds of file that hold tensors."""

import importlib.util
import zipfile
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from samewise.checkpoint.files import Files
from samewise.errors import LoadError, first_line

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
"""In order of preference. Either may be sharded, with an index."""

_TYPES = {"F64": "float64", "F32": "float32", "BF16": "bfloat16", "F16": "float16"}


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class Store(Protocol):
    contents: dict[str, Stored]

    def read(self, key: str) -> NDArray[Any]: ...

    def close(self) -> None: ...


class _Safetensors:
    """Opened for each tensor, so that no file stays mapped."""

    def __init__(self, files: Files, name: str) -> None:
        self._files, self._name, self._path = files, name, files.path(name)
        with self._open() as reader:
            views = ((key, reader.get_slice(key)) for key in reader.keys())  # noqa: SIM118 (the reader is not iterable)
            self.contents = {
                key: Stored(tuple(view.get_shape()), _TYPES.get(view.get_dtype(), view.get_dtype()))
                for key, view in views
            }

    def read(self, key: str) -> NDArray[Any]:
        with self._open() as reader:
            array: NDArray[Any] = reader.get_tensor(key)
        return array

    def close(self) -> None:
        """Nothing is open."""

    def _open(self) -> Any:
        try:
            return safe_open(self._path, framework="numpy", backend="pread")
        except (SafetensorError, OSError) as error:
            raise self._files.damaged(self._name, error) from error


class _Pickle:
    """Through the reader of PyTorch's that runs no code from the file."""

    def __init__(self, files: Files, name: str) -> None:
        if not importlib.util.find_spec("torch"):
            raise LoadError(
                f"{files.name} has only pickled weights ({name}), which take PyTorch to read. "
                'Install the torch extra: pip install "samewise[torch]"'
            )
        self._files, self._name = files, name
        self._tensors: Any = None
        self.contents = {
            key: Stored(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
            for key, tensor in self._load().items()
        }

    def read(self, key: str) -> NDArray[Any]:
        array: NDArray[Any] = self._load()[key].detach().float().contiguous().numpy()
        return array

    def close(self) -> None:
        self._tensors = None

    def _load(self) -> Any:
        import torch

        if self._tensors is None:
            path = self._files.path(self._name)
            try:
                found = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
                self._tensors = {str(key): value for key, value in found.items() if isinstance(value, torch.Tensor)}
            except Exception as error:  # It raises every kind.
                raise LoadError(
                    f"{path} is damaged, or holds pickled objects that are not tensors ({first_line(error)[:60]}). "
                    "Get it again, or use safetensors."
                ) from error
        return self._tensors


def open_store(files: Files, name: str) -> Store:
    return _Safetensors(files, name) if name.endswith(".safetensors") else _Pickle(files, name)


def weight_files(files: Files) -> Sequence[str]:
    """Those that the checkpoint should have, whether it does or not."""
    for single in WEIGHT_FILES:
        if single in files.names:
            return [single]
        if (index := files.read_json(f"{single}.index.json")) is not None:
            shards = index.get("weight_map")
            if not isinstance(shards, dict) or not all(isinstance(file, str) for file in shards.values()):
                raise files.damaged(f"{single}.index.json", ValueError("no weight_map"))
            return sorted(set(shards.values()))
    return WEIGHT_FILES[:1]
