"""Whisper's log-mel spectrogram, a few seconds at a time."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from samewise._native import LogMel
from samewise.models.portable_math import log, power

Floats = NDArray[np.float32]

SAMPLE_RATE, FRAME_SAMPLES, HOP_SAMPLES = 16000, 400, 160
FRAME_SECONDS = HOP_SAMPLES / SAMPLE_RATE
_MARGIN = FRAME_SAMPLES // 2
_DECADES_KEPT = 8

# Slaney's scale is linear up to 1 kHz, which is 15 mels. From there on, 27 mels are a factor of 6.4.
_KNEE_HERTZ, _KNEE_MELS, _LOG_PER_MEL = 1000, 15, log(6.4) / 27


def _hertz(mels: float) -> float:
    if mels < _KNEE_MELS:
        return mels * _KNEE_HERTZ / _KNEE_MELS
    return _KNEE_HERTZ * power(math.e, _LOG_PER_MEL * (mels - _KNEE_MELS))


def _mel_filters(bins: int) -> Floats:
    """Triangles of equal area, each from its lower neighbour's peak to its upper one's."""
    highest = _KNEE_MELS + log(SAMPLE_RATE / 2 / _KNEE_HERTZ) / _LOG_PER_MEL
    peaks = np.array([[_hertz(highest * index / (bins + 1))] for index in range(bins + 2)])
    lower, own, upper = peaks[:-2], peaks[1:-1], peaks[2:]
    frequencies = np.arange(FRAME_SAMPLES // 2 + 1) * (SAMPLE_RATE / FRAME_SAMPLES)
    slopes = np.minimum((frequencies - lower) / (own - lower), (upper - frequencies) / (upper - own))
    filters: Floats = (np.maximum(slopes, 0) * (2 / (upper - lower))).astype(np.float32)
    return filters


class Spectrogram:
    def __init__(self, bins: int, window_frames: int) -> None:
        self.bins, self.window_frames = bins, window_frames
        self._log_mel = LogMel(FRAME_SAMPLES, HOP_SAMPLES, _mel_filters(bins))

    def frames(self, blocks: Iterable[Floats]) -> Iterator[Floats]:
        """Blocks of frames, from blocks of samples. Each frame is centred on its hop, and the ends are mirrored."""
        pending, is_mirrored = np.empty(0, np.float32), False
        for block in self._filling_a_window(blocks):
            pending = np.concatenate([pending, block])
            if not is_mirrored and len(pending) > FRAME_SAMPLES:
                pending, is_mirrored = np.pad(pending, (_MARGIN, 0), "reflect"), True
            frames = self._whole_frames(pending if is_mirrored else pending[:0])
            pending = pending[len(frames) * HOP_SAMPLES :]
            yield frames
        yield self._whole_frames(np.pad(pending, (0, _MARGIN), "reflect"))[:-1]

    def _filling_a_window(self, blocks: Iterable[Floats]) -> Iterator[Floats]:
        lacking = self.window_frames * HOP_SAMPLES
        for block in blocks:
            lacking -= len(block)
            yield block
        yield np.zeros(max(lacking, 0), np.float32)

    def _whole_frames(self, samples: Floats) -> Floats:
        frames = np.empty((self._log_mel.frames_in(len(samples)), self.bins), np.float32)
        self._log_mel.run(samples, frames)
        return frames


def to_features(frames: Floats, loudest: np.float32) -> Floats:
    """The floor follows the loudest bin of the whole recording, so no window can be made before all are seen."""
    features: Floats = (np.maximum(frames, loudest - np.float32(_DECADES_KEPT)) + np.float32(4)) / np.float32(4)
    return features
