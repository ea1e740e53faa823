"""A recording is read twice, first to check and measure it and then for its windows, so that it is never held whole."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import numpy as np

from samewise.audio.sounds import Sound
from samewise.audio.spectrogram import HOP_SAMPLES, SAMPLE_RATE, Floats, Spectrogram, to_features
from samewise.errors import GenerationError, InputError

_STATED_SLACK_SECONDS = 1  # A stated length may count an encoder's padding.


class TooLongError(InputError):
    """The decoded sound passes the limit that the caller set."""


@dataclass(frozen=True)
class Recording:
    name: str
    """For a message."""
    duration: float
    num_frames: int
    """With the silence that fills a short one's window."""
    num_sounding_frames: int
    read_features: Callable[[], Iterator[Floats]]
    """Blocks of frames, from the start."""


def scan(sound: Sound, spectrogram: Spectrogram, most_seconds: float | None = None) -> Generator[None, None, Recording]:
    """It yields after every few seconds of sound, so that its caller can take turns or give up."""
    num_samples, num_frames, loudest = 0, 0, np.float32(-np.inf)

    def check_length(seconds: float) -> None:
        if most_seconds is not None and seconds > most_seconds:
            raise TooLongError(f"{sound.name} is longer than the limit of {most_seconds:g} seconds. Split it.")

    if most_seconds is not None:
        check_length(sound.stated_seconds() - _STATED_SLACK_SECONDS)

    def checked() -> Iterator[Floats]:
        nonlocal num_samples
        for block in sound.read():
            num_samples += len(block)
            check_length(num_samples / SAMPLE_RATE)
            if not np.isfinite(block).all():
                raise InputError(f"{sound.name} has samples that are not finite numbers. Check how it was made.")
            yield block

    for frames in spectrogram.frames(checked()):
        num_frames, loudest = num_frames + len(frames), frames.max(initial=loudest)
        yield
    if not num_samples:
        raise InputError(f"{sound.name} has no samples. Check how it was recorded.")

    def read_features() -> Iterator[Floats]:
        return (to_features(frames, loudest) for frames in spectrogram.frames(sound.read()))

    sounding = min(-(-num_samples // HOP_SAMPLES), num_frames)
    return Recording(sound.name, num_samples / SAMPLE_RATE, num_frames, sounding, read_features)


def scan_at_once(sound: Sound, spectrogram: Spectrogram) -> Recording:
    steps = scan(sound, spectrogram)
    while (recording := advance_scan(steps)) is None:
        pass
    return recording


def advance_scan(steps: Generator[None, None, Recording]) -> Recording | None:
    try:
        return next(steps)
    except StopIteration as end:
        recording: Recording = end.value
        return recording


class WindowReader:
    """It keeps only the frames from the last window's start on."""

    def __init__(self, recording: Recording, bins: int, window_frames: int) -> None:
        self._recording, self._blocks, self._size = recording, recording.read_features(), window_frames
        self._start, self._held = 0, np.empty((0, bins), np.float32)

    def window_at(self, start: int) -> Floats:
        """Never one before the last. What lies past the end is zeros, which as features are not silence."""
        parts, end = [self._held], min(start + self._size, self._recording.num_frames)
        while self._start + sum(map(len, parts)) < end:
            if (block := next(self._blocks, None)) is None:
                raise GenerationError(f"{self._recording.name} has become shorter since it was checked. Try again.")
            parts.append(block)
        self._start, self._held = start, np.concatenate(parts)[start - self._start :]
        return np.pad(self._held[: end - start], ((0, start + self._size - end), (0, 0)))
