"""The header of a GGUF file: its metadata, and where its tensors lie.

The file is untrusted, so every count is held against the bytes that are left before anything is allocated for it.
The `gguf` package's reader does not do that, and takes seconds over a vocabulary.
"""

import math
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from samewise.errors import brief

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 64 << 20
MAX_ENTRIES = 1 << 16
"""Of the metadata, and of the tensors."""
MAX_TEXTS = 1 << 21

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_FLOAT32, _TEXT, _ARRAY = 6, 8, 9
_MOST_DIMENSIONS = 4


class UnsupportedError(ValueError):
    """The file may be sound. The message continues a sentence that starts with its name."""


@dataclass(frozen=True)
class Texts:
    """An array of texts. As Python's strings, a vocabulary would take several times the memory."""

    count: int
    stored: bytes

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        cursor = _Cursor(BytesIO(self.stored), len(self.stored))
        return (cursor.text() for _ in range(self.count))


class TensorEntry(NamedTuple):
    shape: tuple[int, ...]
    """In NumPy's order, which is the reverse of the file's."""
    kind: str
    start: int
    row_bytes: int

    @property
    def size(self) -> int:
        return self.row_bytes * math.prod(self.shape[:-1])


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]


class _Cursor:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size, self.position = file, size, 0

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > self._size:
            raise ValueError(f"its header goes on past its {self._size} bytes")
        if self.position > MAX_HEADER_BYTES:
            raise ValueError(f"its header is over the limit of {MAX_HEADER_BYTES >> 20} MB")
        return self._file.read(count)

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def count(self, what: str, most: int, code: str = "Q") -> int:
        if (count := int(self.number(code))) > most:
            raise ValueError(f"it claims {count} {what}, and the limit is {most}")
        return count

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind == _ARRAY:
            return self._array()
        if kind == _TEXT:
            return self.text()
        number = self.number(_number_code(kind))
        # 0.9 should read as 0.9, and not as the float32 nearest to it.
        return float(str(np.float32(number))) if kind == _FLOAT32 else number

    def _array(self) -> Any:
        if (kind := self.number("I")) != _TEXT:
            element = np.dtype("<" + _number_code(kind))
            return np.frombuffer(self.take(self.number("Q") * element.itemsize), element)
        count, stored = self.count("texts in one array", MAX_TEXTS), bytearray()
        for _ in range(count):
            stored += (length := self.take(8))
            stored += self.take(int.from_bytes(length, "little"))
        return Texts(count, bytes(stored))


def _number_code(kind: int) -> str:
    if kind not in _NUMBERS:
        raise ValueError("it has an array of arrays" if kind == _ARRAY else f"a value has the unknown type {kind}")
    return _NUMBERS[kind]


def read_header(path: Path) -> GgufHeader:
    """Raises ValueError with the reason."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        cursor = _Cursor(file, size)
        if file.read(len(MAGIC)) != MAGIC:
            raise ValueError("it does not start as a GGUF file does")
        cursor.position = len(MAGIC)
        _check_version(cursor.number("I"))
        num_tensors, num_keys = cursor.count("tensors", MAX_ENTRIES), cursor.count("keys", MAX_ENTRIES)
        metadata = {cursor.text(): cursor.value() for _ in range(num_keys)}
        tensors = dict(_read_entry(cursor) for _ in range(num_tensors))
    if len(metadata) < num_keys or len(tensors) < num_tensors:
        raise ValueError("it has a name twice")
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"its alignment is {brief(alignment)}")
    data_start = cursor.position + -cursor.position % alignment
    tensors = {name: entry._replace(start=data_start + entry.start) for name, entry in tensors.items()}
    _check_places(tensors, size)
    return GgufHeader(metadata, tensors)


def _check_version(version: int) -> None:
    if version in (2 << 24, 3 << 24):
        raise UnsupportedError("is a big-endian GGUF file. Use the little-endian one.")
    if version not in (2, 3):
        raise UnsupportedError(f"has version {version} of GGUF, and samewise reads 2 and 3. Convert the model again.")


def _read_entry(cursor: _Cursor) -> tuple[str, TensorEntry]:
    from gguf import GGML_QUANT_SIZES

    name = cursor.text()
    shape = tuple(reversed([cursor.number("Q") for _ in range(cursor.count("dimensions", _MOST_DIMENSIONS, "I"))]))
    number, offset = cursor.number("I"), cursor.number("Q")
    if (kind := next((each for each in GGML_QUANT_SIZES if each == number), None)) is None:
        raise UnsupportedError(
            f"has its tensor {brief(name)} in type {number}, which the gguf package does not know. "
            "Upgrade that package, or use another quantization."
        )
    block_weights, block_bytes = GGML_QUANT_SIZES[kind]
    if not shape or 0 in shape or shape[-1] % block_weights:
        raise ValueError(f"the tensor {brief(name)} cannot have the shape {list(shape)} in {kind.name}")
    return name, TensorEntry(shape, kind.name, offset, shape[-1] // block_weights * block_bytes)


def _check_places(tensors: dict[str, TensorEntry], file_bytes: int) -> None:
    """Tensors that overlap could make a small file a huge model."""
    end = 0
    for name, entry in sorted(tensors.items(), key=lambda item: item[1].start):
        if entry.start < end:
            raise ValueError(f"the tensor {brief(name)} overlaps another")
        if (end := entry.start + entry.size) > file_bytes:
            raise ValueError(f"it has {file_bytes} bytes, but the tensor {brief(name)} ends at {end}")
