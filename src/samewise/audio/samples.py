"""What an array and a decoded file have in common: their limits, and the way to one channel of floats."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from samewise.audio.spectrogram import Floats

BLOCK_SECONDS = 5
MOST_CHANNELS = 64
RATES = range(1000, 768_001)


def to_mono(block: NDArray[Any]) -> Floats:
    """`block` has a row for each instant. The mean is in float64, so that equal channels give just their samples."""
    with np.errstate(all="ignore"):  # The scan names what is not finite.
        mean = block.mean(axis=1, dtype=np.float64)
        if block.dtype.kind != "f":
            mean = mean / (1 << (8 * block.itemsize - 1)) - (block.dtype.kind == "u")
        mono: Floats = mean.astype(np.float32)
    return mono
