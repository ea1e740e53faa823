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

from samewise.audio.samples import BLOCK_SECONDS, MOST_CHANNELS, RATES, to_mono
from samewise.audio.spectrogram import SAMPLE_RATE, Floats
from samewise.errors import InputError, brief, first_line
from samewise.settings.kinds import integer

_RATE = integer(RATES[0], RATES[-1])
_FORMS = "a path, a file's bytes, an open file or a pair of samples and their rate"


class Sound(NamedTuple):
    name: str
    """For a message, whose sentence it can begin."""
    read: Callable[[], Iterator[Floats]]
    """Each call starts from the beginning."""
    stated_seconds: Callable[[], float] = float
    """Its length, if that is known without reading it, and otherwise 0."""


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
    if hasattr(given, "read"):
        given = _read_all(given, name)
    if isinstance(given, bytes | bytearray | memoryview):
        return _of_bytes(bytes(given), name)
    # As the datasets library and transformers' pipeline have them.
    if isinstance(given, Mapping) and "sampling_rate" in given and given.keys() & {"array", "raw"}:
        given = given.get("array", given.get("raw")), given["sampling_rate"]
    elif isinstance(given, Mapping) and (undecoded := given.get("bytes") or given.get("path")):
        return to_sound(undecoded, name)
    if isinstance(given, tuple | list) and len(given) == 2 and not isinstance(given[0], Real):
        return _of_samples(given[0], _read_rate(given[1]), name)
    if hasattr(given, "shape"):
        raise InputError(f"{name} is an array without its sampling rate. Give a pair, such as (samples, 16000).")
    raise InputError(f"{name} must be {_FORMS}, in that order, not {brief(given)}.")


def load_decoder(need: str = "Reading a file of sound") -> ModuleType:
    if not find_spec("av"):
        raise InputError(f'{need} takes PyAV. Install the audio extra: pip install "samewise[audio]"')
    from samewise.audio import decoder

    return decoder


def _read_all(file: Any, name: str) -> Any:
    if isinstance(file, io.TextIOBase):
        raise InputError(f'{name} is a file that is open for text. Open it with the mode "rb".')
    try:
        return file.read()
    except (OSError, ValueError) as error:
        raise InputError(f"{name} is a file that cannot be read ({first_line(error)}). Give its path.") from error


def _read_rate(given: Any) -> int:
    is_whole = isinstance(given, float) and given.is_integer()  # As in 16e3.
    return _RATE.parse("The sampling rate", int(given) if is_whole else given)


def _of_path(given: str) -> Sound:
    name, path = brief(given), Path(given)
    try:
        path = (path if os.path.lexists(path) else path.expanduser()).absolute()
        mode = path.stat().st_mode
        piped = path.read_bytes() if stat.S_ISFIFO(mode) else None  # A pipe can be read only once.
    except (OSError, ValueError, RuntimeError) as error:
        advice = "samewise opens no address: download it first." if "://" in given else "Check the path."
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(f"Cannot read {name}: {reason}. {advice}") from error
    if piped is not None:
        return _of_bytes(piped, name)
    if not stat.S_ISREG(mode):
        raise InputError(f"{name} is a {'folder' if stat.S_ISDIR(mode) else 'device'}. Give a recording's file.")
    return _of_file(name, partial(io.FileIO, path))


def _of_bytes(data: bytes, name: str) -> Sound:
    return _of_file(name, partial(io.BytesIO, data))


def _of_file(name: str, open_file: Callable[[], io.IOBase]) -> Sound:
    decoder = load_decoder()
    return Sound(name, partial(decoder.decode, name, open_file), partial(decoder.stated_seconds, name, open_file))


def _to_array(given: Any) -> NDArray[Any]:
    if hasattr(given, "detach"):  # A tensor, perhaps in bfloat16, which NumPy lacks.
        given = given.detach().cpu()
        given = (given.float() if given.is_floating_point() else given).numpy()
    return np.asarray(given)


def _of_samples(given: Any, rate: int, name: str) -> Sound:
    try:
        samples = _to_array(given)
    except (TypeError, ValueError):
        samples = np.empty(())
    is_pcm = samples.dtype.name in ("uint8", "int16", "int32")
    if not (is_pcm or samples.dtype.kind == "f") or samples.ndim not in (1, 2):
        raise InputError(
            f"{name} has {brief(given)} for its samples, but they must be floats from -1 to 1, or int16, int32 or "
            "uint8, with an axis for time and perhaps one for the channels."
        )
    samples = np.atleast_2d(samples)
    if min(samples.shape) > MOST_CHANNELS:
        raise InputError(f"{name} has the shape {list(samples.shape)}, so over {MOST_CHANNELS} channels. Mix them.")
    if samples.shape[0] < samples.shape[1]:
        samples = samples.T

    def blocks() -> Iterator[Floats]:
        size = BLOCK_SECONDS * rate
        return (to_mono(samples[start : start + size]) for start in range(0, len(samples) if samples.size else 0, size))

    if rate == SAMPLE_RATE:
        return Sound(name, blocks)
    resample = load_decoder(f"Bringing {rate} Hz to {SAMPLE_RATE}").resample
    return Sound(name, lambda: resample(blocks(), rate))
