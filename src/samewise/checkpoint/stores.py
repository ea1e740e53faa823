"""What holds a checkpoint's tensors: safetensors, and PyTorch's pickles."""

import importlib.util
import json
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from samewise.checkpoint.files import ModelFiles
from samewise.checkpoint.quantized import QuantizedTensor
from samewise.errors import LoadError, first_line

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
"""In order of preference. Either may be sharded, with an index."""

READ_AS = {"float64": "float32", "float32": "float32", "bfloat16": "bfloat16", "float16": "float16"}
FLOAT_TYPES = {"F64": "float64", "F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_CODE_TYPES = {"I8": "int8", "I32": "int32", "I64": "int64", "F8_E4M3": "uint8"}
_CONV1D = re.compile(r"\.(attn|mlp)\.c_\w+\.weight$")
_LEAST_MAPPED_BYTES = 1 << 12


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    quantized: QuantizedTensor | None = None
    """How it is stored, if reading it dequantizes it."""


class Store(Protocol):
    contents: dict[str, TensorInfo]
    config_source: str
    """Where the model's sizes come from, for a message."""

    def read(self, key: str) -> NDArray[Any]: ...

    def close(self) -> None: ...


def numpy_type(name: str) -> np.dtype[Any]:
    if name in ("bfloat16", "float8_e4m3fn"):
        import ml_dtypes  # noqa: F401 (teaches NumPy the types, which takes half a second)
    return np.dtype(name)


def is_conv1d(config: Mapping[str, Any], key: str) -> bool:
    """GPT-2 keeps these as [inputs, outputs], which a quantized file does not."""
    return config.get("model_type") == "gpt2" and bool(_CONV1D.search(key))


class StoredTensor(NamedTuple):
    owner: str
    store: Store
    key: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.store.contents[self.key].shape

    @property
    def dtype(self) -> str:
        return self.store.contents[self.key].dtype

    def quantized(self, shape: tuple[int, ...]) -> QuantizedTensor | None:
        if found := self.store.contents[self.key].quantized:
            self._check_shape(shape)
        return found

    def read(self, shape: tuple[int, ...]) -> NDArray[Any]:
        """As float32, bfloat16 or float16."""
        self._check_shape(shape)
        if self.dtype not in READ_AS:
            raise LoadError(
                f"The tensor {self.key} of {self.owner} has type {self.dtype}, and no quantization_config says what "
                "that means. Use an unquantized checkpoint, or the config.json that was saved with this one."
            )
        wanted = numpy_type(READ_AS[self.dtype])
        return self.store.read(self.key).astype(wanted, copy=False)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape != shape:
            source = self.store.config_source
            fix = f"Use the {source} that was saved with these weights." if "." in source else "Get the file again."
            raise LoadError(
                f"The tensor {self.key} of {self.owner} has shape {list(self.shape)}, but its {source} calls for "
                f"{list(shape)}. {fix}"
            )


class _Safetensors:
    """Read with pread, so that no part of the file stays mapped."""

    config_source = "config.json"

    def __init__(self, files: ModelFiles, name: str) -> None:
        self._files, self._name, self._path = files, name, files.path(name)
        self._reader: Any = None
        with self._reading() as reader:
            views = ((key, reader.get_slice(key)) for key in reader.keys())  # noqa: SIM118 (the reader is not iterable)
            self.contents = {
                key: TensorInfo(tuple(view.get_shape()), FLOAT_TYPES.get(view.get_dtype(), view.get_dtype()))
                for key, view in views
            }

    def read(self, key: str) -> NDArray[Any]:
        with self._reading() as reader:
            array: NDArray[Any] = reader.get_tensor(key)
        return array

    def close(self) -> None:
        self._reader = None

    @contextmanager
    def _reading(self) -> Iterator[Any]:
        try:
            self._reader = self._reader or safe_open(self._path, framework="numpy", backend="pread")
            yield self._reader
        except (SafetensorError, OSError, ValueError) as error:
            raise self._files.damaged(self._name, error) from error


class _MappedSafetensors(_Safetensors):
    """Its arrays are views of the file, which saves copying them. Whoever keeps one would see the file change."""

    def __init__(self, files: ModelFiles, name: str) -> None:
        super().__init__(files, name)  # The library checks the header, but does not tell where a tensor lies.
        with self._reading():
            self._file = self._path.open("rb")  # Once, since another checkpoint may take its name meanwhile.
            self._header = json.loads(self._file.read(int.from_bytes(self._file.read(8), "little")))
            self._data_start = self._file.tell()

    def read(self, key: str) -> NDArray[Any]:
        (shape, dtype, _), (start, end) = self.contents[key], self._header[key]["data_offsets"]
        with self._reading():
            if end - start < _LEAST_MAPPED_BYTES:
                self._file.seek(self._data_start + start)
                stored = np.fromfile(self._file, np.uint8, end - start)
            else:
                stored = np.asarray(np.memmap(self._file, np.uint8, "r", self._data_start + start, end - start))
            return np.require(stored.view(numpy_type(_CODE_TYPES.get(dtype, dtype))).reshape(shape), requirements="A")

    def close(self) -> None:
        super().close()
        self._file.close()


class HeldTensors:
    """PyTorch's, in memory."""

    config_source = "config.json"

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._tensors = tensors
        self.contents = {
            key: TensorInfo(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
            for key, tensor in tensors.items()
        }

    def read(self, key: str) -> NDArray[Any]:
        array: NDArray[Any] = self._tensors[key].detach().cpu().float().contiguous().numpy()
        return array

    def close(self) -> None:
        self._tensors = {}


def _unpickle(files: ModelFiles, name: str) -> dict[str, Any]:
    """Through the reader of PyTorch's that runs no code from the file."""
    if not importlib.util.find_spec("torch"):
        raise LoadError(
            f"{files.name} has only pickled weights ({name}), which take PyTorch to read. "
            'Install the torch extra: pip install "samewise[torch]"'
        )
    import torch

    path = files.path(name)
    try:
        found = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {str(key): value for key, value in found.items() if isinstance(value, torch.Tensor)}
    except Exception as error:  # It raises every kind.
        raise LoadError(
            f"{path} is damaged, or holds pickled objects that are not tensors ({first_line(error)[:60]}). "
            "Get it again, or use safetensors."
        ) from error


def open_store(files: ModelFiles, name: str, *, mapped: bool = False) -> Store:
    """`mapped` is for a reader that copies all that it keeps."""
    if not name.endswith(".safetensors"):
        return HeldTensors(_unpickle(files, name))
    return _MappedSafetensors(files, name) if mapped else _Safetensors(files, name)


def weight_files(files: ModelFiles) -> Sequence[str]:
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
