"""The GGUF types that stay packed: from a type's blocks to a layout's codes and scales.

Each function takes the bytes of some blocks, with a row for each. Its results may have any shape, as long as they
are in the order of the weights.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samewise.checkpoint.quantized import Bytes, CodedRows, CodeType, ScaleType, bit_fields


def _half(blocks: Bytes, start: int) -> NDArray[Any]:
    return np.ascontiguousarray(blocks[:, start : start + 2]).view(np.float16)


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` bytes give their lowest fields to as many weights, then their next fields, and so on."""
    runs = np.ascontiguousarray(packed).reshape(-1, run)
    return bit_fields(runs, bits, axis=1).reshape(len(packed), -1)


def _q8_0(blocks: Bytes) -> CodedRows:
    return CodedRows(blocks[:, 2:] ^ np.uint8(0x80), [_half(blocks, 0)])


def _q4_0(blocks: Bytes) -> CodedRows:
    return CodedRows(_fields(blocks[:, 2:], 4, 16), [_half(blocks, 0)])


def _q5_0(blocks: Bytes) -> CodedRows:
    fifth_bits = np.unpackbits(blocks[:, 2:6], axis=1, bitorder="little")
    return CodedRows(_fields(blocks[:, 6:], 4, 16) | fifth_bits * 16, [_half(blocks, 0)])


def _k_planes(blocks: Bytes) -> list[NDArray[Any]]:
    """Twelve bytes hold eight scales and eight minimums, of six bits each.

    The first four of each have a byte. The last four take the spare bits of those bytes, and half of a further one.
    """
    scales, minimums, rest = (np.ascontiguousarray(blocks[:, start : start + 4]) for start in (4, 8, 12))
    return [
        _half(blocks, 0),
        np.hstack([scales & 63, scales >> 6 << 4 | rest & 15]),
        _half(blocks, 2),
        np.hstack([minimums & 63, minimums >> 6 << 4 | rest >> 4]),
    ]


def _q4_k(blocks: Bytes) -> CodedRows:
    return CodedRows(_fields(blocks[:, 16:], 4, 32), _k_planes(blocks))


def _q5_k(blocks: Bytes) -> CodedRows:
    return CodedRows(_fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) * 16, _k_planes(blocks))


def _q6_k(blocks: Bytes) -> CodedRows:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) * 16
    return CodedRows(codes, [_half(blocks, 208), blocks[:, 192:208].view(np.int8)])


def _iq4_xs(blocks: Bytes) -> CodedRows:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) * 16
    return CodedRows(_fields(blocks[:, 8:], 4, 16), [_half(blocks, 0), scales.view(np.int8) - 32])


class BlockType(NamedTuple):
    split: Callable[[Bytes], CodedRows]
    codes: CodeType
    scales: ScaleType
    group_size: int = 32


PACKED_TYPES = {
    "Q8_0": BlockType(_q8_0, "bits8", "halves"),
    "Q4_0": BlockType(_q4_0, "bits4", "halves"),
    "Q5_0": BlockType(_q5_0, "bits5", "halves"),
    "IQ4_NL": BlockType(_q4_0, "table4", "halves"),
    "Q4_K": BlockType(_q4_k, "bits4", "nested_with_minimums"),
    "Q5_K": BlockType(_q5_k, "bits5", "nested_with_minimums"),
    "Q6_K": BlockType(_q6_k, "bits6", "nested", group_size=16),
    "IQ4_XS": BlockType(_iq4_xs, "table4", "nested"),
}
