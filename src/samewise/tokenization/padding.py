"""The rows of ids that calling a tokenizer gives: cut, padded, and as lists or tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Self

import numpy as np

from samewise.errors import InputError, brief
from samewise.settings.kinds import to_python

Rows = list[list[int]]

_MOST_PADDING = 1 << 24
_CHOICES = {
    "padding": (False, True, "longest", "max_length", "do_not_pad"),
    "truncation": (None, False, True, "longest_first", "only_first", "do_not_truncate"),
    "padding_side": ("left", "right"),
    "return_tensors": (None, "np", "pt"),
}


class EncodedTexts(dict[str, Any]):
    """Its entries are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The tokenizer's result has no {name}, only {', '.join(self)}.")
        return self[name]

    def to(self, device: Any) -> Self:
        return type(self)({name: each.to(device) if hasattr(each, "to") else each for name, each in self.items()})


@dataclass(frozen=True)
class RowShape:
    """The keywords of a call that decide the rows' length and type."""

    padding_side: str
    padding: bool | str = False
    truncation: bool | str | None = None
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    return_tensors: str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if not isinstance(value := getattr(self, name), str | int | None) or value not in choices:
                raise InputError(f"{name} is {brief(value)}, but must be one of {', '.join(map(repr, choices))}.")
        for name in ("max_length", "pad_to_multiple_of"):
            if (size := to_python(getattr(self, name))) is not None and not (type(size) is int and size > 0):
                raise InputError(f"{name} is {brief(size)}, but must be a positive integer.")

    @property
    def truncates(self) -> bool:
        """As in transformers, a max_length without padding means truncation."""
        if self.truncation is None:
            return bool(self.max_length) and not self.padding
        return self.truncation not in (False, "do_not_truncate")

    def width(self, rows: Rows, limit: int | None) -> int | None:
        """None for no padding."""
        width = limit if self.padding == "max_length" else max(map(len, rows), default=0)
        if self.padding in (False, "do_not_pad") or width is None:
            return None
        width += -width % (self.pad_to_multiple_of or 1)
        if width > _MOST_PADDING:
            raise InputError(f"A row would be padded to {brief(width)} tokens. Pad to at most {_MOST_PADDING}.")
        return width

    def padded(self, rows: Rows, filler: Any, width: int | None) -> Rows:
        gaps = ([filler] * ((width or 0) - len(row)) for row in rows)
        return [gap + row if self.padding_side == "left" else row + gap for row, gap in zip(rows, gaps, strict=True)]

    def result(self, columns: Mapping[str, Rows], *, is_one_text: bool) -> EncodedTexts:
        if self.return_tensors:
            return EncodedTexts({name: self._tensor(rows) for name, rows in columns.items()})
        return EncodedTexts({name: rows[0] if is_one_text else rows for name, rows in columns.items()})

    def _tensor(self, rows: Rows) -> Any:
        if len(set(map(len, rows))) > 1:
            raise InputError("Texts of different lengths make no tensor. Give padding=True, or no return_tensors.")
        array = np.array(rows, np.int64)
        if self.return_tensors == "np":
            return array
        if not find_spec("torch"):
            raise InputError('return_tensors="pt" needs PyTorch. Give "np", or pip install "samewise[torch]"')
        import torch

        return torch.from_numpy(array)
