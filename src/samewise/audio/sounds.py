"""The forms that a recording can take. Each reads as blocks of mono samples at Whisper's rate."""

import io
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samewise.audio.spectrogram import SAMPLE_RATE, Floats
from samewise.errors import InputError, brief
from samewise.settings.kinds import integer

BLOCK_SECONDS = 5
_RATE = integer(1000, 768_000)
_MOST_CHANNELS = 64
_FORMS = "a path, a file's bytes, an open file or a pair of samples and their rate"


class Sound(NamedTuple):
    name: str
    """For a message, whose sentence it can begin."""
    read: Callable[[], Iterator[Floats]]
    """Each call starts from the beginning."""


def as_recordings(given: Any) -> list[Any]:
    """One recording or many."""
    is_one = isinstance(given, str | bytes | bytearray | memoryview | Mapping) or hasattr(given, "read")
    if is_one or hasattr(given, "shape") or not hasattr(given, "__iter__"):
        return [given]
    items = list(given)
    return [items] if any(isinstance(item, Real) for item in items[:2]) else items


def to_sound(given: Any, name: str = "The recording") -> Sound:
    """`name` is for one that has no path."""
    if isinstance(given, str | os.PathLike):
        return _of_path(os.fsdecode(given))
    if isinstance(given, io.BufferedIOBase | io.RawIOBase):
        given = given.read()
    if isinstance(given, bytes | bytearray | memoryview):
        return _of_bytes(bytes(given), name)
    # As the datasets library and transformers' pipeline have them.
    if isinstance(given, Mapping) and "sampling_rate" in given and given.keys() & {"array", "raw"}:
        given = given.get("array", given.get("raw")), given["sampling_rate"]
    if isinstance(given, tuple | list) and len(given) == 2 and not isinstance(given[0], Real):
        return _of_samples(given[0], _RATE.parse("The sampling rate", given[1]), name)
    if hasattr(given, "shape"):
        raise InputError(f"{name} is an array without its sampling rate. Give a pair, such as (samples, 16000).")
    raise InputError(f"{name} must be {_FORMS}, in that order, not {brief(given)}.")


def _decoder(need: str) -> ModuleType:
    if not find_spec("av"):
        raise InputError(f'{need} takes PyAV. Install the audio extra: pip install "samewise[audio]"')
    from samewise.audio import decoder

    return decoder


def _of_path(given: str) -> Sound:
    name, path = brief(given), Path(given)
    try:
        path = path.expanduser().absolute()
        if not stat.S_ISREG(path.stat().st_mode):
            return _of_bytes(path.read_bytes(), name)  # A pipe can be read only once.
    except (OSError, ValueError, RuntimeError) as error:
        advice = "samewise opens no address: download it first." if "://" in given else "Check the path."
        raise InputError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}. {advice}") from error
    return Sound(name, partial(_decoder("Reading a file of sound").decode, name, partial(path.open, "rb")))


def _of_bytes(data: bytes, name: str) -> Sound:
    return Sound(name, partial(_decoder("Reading a file of sound").decode, name, partial(io.BytesIO, data)))


def _of_samples(given: Any, rate: int, name: str) -> Sound:
    try:
        samples = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    except (TypeError, ValueError):
        samples = np.empty(())
    is_pcm = samples.dtype.name in ("uint8", "int16", "int32")
    if not (is_pcm or samples.dtype.kind == "f") or samples.ndim not in (1, 2):
        raise InputError(
            f"{name} has {brief(given)} for its samples, but they must be floats from -1 to 1, or int16, int32 or "
            "uint8, with an axis for time and perhaps one for the channels."
        )
    if samples.ndim == 2 and min(samples.shape) > _MOST_CHANNELS:
        raise InputError(f"{name} has the shape {list(samples.shape)}, so over {_MOST_CHANNELS} channels. Mix them.")
    if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:
        samples = samples.T

    def blocks() -> Iterator[Floats]:
        size = BLOCK_SECONDS * rate
        return (_mono(samples[start : start + size]) for start in range(0, len(samples) if samples.size else 0, size))

    if rate == SAMPLE_RATE:
        return Sound(name, blocks)
    resample = _decoder(f"Bringing {rate} Hz to {SAMPLE_RATE}").resample
    return Sound(name, lambda: resample(blocks(), rate))


def _mono(block: NDArray[Any]) -> Floats:
    with np.errstate(all="ignore"):  # The scan names what is not finite.
        floats = block.astype(np.float32)
        if block.dtype.kind != "f":
            half = np.float32(1 << (8 * block.itemsize - 1))
            floats = floats / half - np.float32(block.dtype.kind == "u")
        mono: Floats = floats if floats.ndim == 1 else floats.mean(axis=1, dtype=np.float32)
    return mono
