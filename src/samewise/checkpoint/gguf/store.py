"""A GGUF model's tensors, under transformers' names and in transformers' arrangement."""

from collections.abc import Mapping
from functools import cached_property
from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samewise.checkpoint.files import ModelFiles
from samewise.checkpoint.gguf.blocks import PACKED_TYPES
from samewise.checkpoint.gguf.header import TensorEntry
from samewise.checkpoint.quantized import Bytes, CodedRows, GroupLayout, even_groups, pieces
from samewise.checkpoint.stores import FLOAT_TYPES, READ_AS, TensorInfo, is_conv1d, numpy_type
from samewise.errors import LoadError


class Place(NamedTuple):
    file: str
    entry: TensorEntry


class GgufStore:
    """It reads a piece at a time and maps nothing, so the file's pages never count as this process's memory."""

    config_source = "header"

    def __init__(self, name: str, files: ModelFiles, places: Mapping[str, Place], config: Mapping[str, Any]) -> None:
        self._name, self._files, self._config = name, files, config
        self._open: dict[str, BufferedReader] = {}
        self._tensors = {key: _Tensor(self, place, self._paired_head_size(key)) for key, place in places.items()}
        self.contents = {key: self._describe(key, tensor) for key, tensor in self._tensors.items()}

    def read(self, key: str) -> NDArray[Any]:
        array = self._tensors[key].read()
        if self._config.get("model_type") == "gemma3_text" and key.endswith("norm.weight"):
            return array.astype(np.float32) - 1  # The converter has added the 1 that the model adds.
        return np.ascontiguousarray(array.T) if is_conv1d(self._config, key) else array

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def read_bytes(self, file: str, start: int, count: int) -> Bytes:
        array = np.empty(count, np.uint8)
        with self._files.reading(file):
            if file not in self._open:
                self._open[file] = self._files.path(file).open("rb")
            self._open[file].seek(start)
            if self._open[file].readinto(array.data) < count:
                raise ValueError("it became shorter while it was read")
        return array

    def unreadable(self, kind: str) -> LoadError:
        return LoadError(
            f"{self._name} has tensors in {kind}, which the gguf package cannot dequantize. "
            "Use another quantization, such as Q4_K_M."
        )

    def _describe(self, key: str, tensor: "_Tensor") -> TensorInfo:
        shape = tensor.shape[::-1] if is_conv1d(self._config, key) else tensor.shape
        if tensor.kind in FLOAT_TYPES:
            return TensorInfo(shape, READ_AS[FLOAT_TYPES[tensor.kind]])
        return TensorInfo(shape, "float32", tensor)

    def _paired_head_size(self, key: str) -> int | None:
        is_paired = self._config.get("model_type") == "llama" and key.split(".")[-2] in ("q_proj", "k_proj")
        return self._config["head_dim"] if is_paired else None


class _Tensor:
    """For llama.cpp's rope, a Llama's queries and keys have the two halves of each head shuffled into pairs."""

    def __init__(self, store: GgufStore, place: Place, paired_head_size: int | None) -> None:
        self._store, self._place, self._head_size = store, place, paired_head_size
        self.shape, self.kind, self.stored_bytes = place.entry.shape, place.entry.kind, place.entry.size

    @cached_property
    def layout(self) -> GroupLayout | None:
        if not (kind := PACKED_TYPES.get(self.kind)):
            return None
        return GroupLayout(kind.codes, kind.scales, even_groups(self.shape[-1], kind.group_size).tobytes())

    def read_codes(self, outputs: slice) -> CodedRows:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        rows, (_, block_bytes) = self._read_rows(outputs), GGML_QUANT_SIZES[GGMLQuantizationType[self.kind]]
        codes, planes = PACKED_TYPES[self.kind].split(rows.reshape(-1, block_bytes))
        by_output = [np.ascontiguousarray(array).reshape(len(rows), -1) for array in (codes, *planes)]
        return CodedRows(by_output[0], by_output[1:])

    def read(self) -> NDArray[Any]:
        entry = self._place.entry
        if len(self.shape) == 1:
            values = self._as_floats(self._store.read_bytes(self._place.file, entry.start, entry.size))
            return values[self._stored_rows(slice(0, len(values)))]
        array = np.empty(self.shape, numpy_type(FLOAT_TYPES.get(self.kind, "float32")))
        for outputs in pieces(*self.shape):
            array[outputs] = self._as_floats(self._read_rows(outputs))
        return array

    def _as_floats(self, stored: Bytes) -> NDArray[Any]:
        from gguf import GGMLQuantizationType, dequantize

        if self.kind in FLOAT_TYPES:
            return stored.view(numpy_type(FLOAT_TYPES[self.kind]))
        try:
            with np.errstate(all="ignore"):  # A weight that is not finite shows in the logits, as in any model.
                return dequantize(stored, GGMLQuantizationType[self.kind])
        except NotImplementedError as error:
            raise self._store.unreadable(self.kind) from error

    def _stored_rows(self, outputs: slice) -> NDArray[np.intp]:
        rows = np.arange(outputs.start, outputs.stop)
        if not (size := self._head_size):
            return rows
        half, index = np.divmod(rows % size, size // 2)
        return np.asarray(rows // size * size + 2 * index + half)

    def _read_rows(self, outputs: slice) -> Bytes:
        (file, entry), rows = self._place, self._stored_rows(outputs)
        first, count = int(rows.min()), int(np.ptp(rows)) + 1
        stored = self._store.read_bytes(file, entry.start + first * entry.row_bytes, count * entry.row_bytes)
        return stored.reshape(count, -1)[rows - first]
