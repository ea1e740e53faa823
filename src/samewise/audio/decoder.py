"""Decodes and resamples with PyAV, which brings its own FFmpeg."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from typing import BinaryIO

import av
import numpy as np

from samewise.audio.spectrogram import SAMPLE_RATE, Floats
from samewise.errors import InputError

_BLOCK_SAMPLES = 5 * SAMPLE_RATE
# Containers that hold their own sound. Playlists and the like, which name other files or addresses, are left out.
_CONTAINERS = "wav,w64,aiff,au,caf,flac,mp3,aac,ac3,eac3,amr,ogg,mov,matroska,avi,asf,flv,mpeg,mpegts,nistsphere,wv"
_ONLY_THESE_BYTES = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}


def decode(name: str, open_file: Callable[[], BinaryIO]) -> Iterator[Floats]:
    try:
        with open_file() as file:
            if not file.read(1):
                raise InputError(f"{name} is empty. Record or copy it again.")
            file.seek(0)
            with _open_container(name, file) as container:
                yield from _to_blocks(_frames_of(name, container))
    except (av.FFmpegError, OSError) as error:
        fault = f"{name} is cut off or damaged" if isinstance(error, av.FFmpegError) else f"Cannot read {name}"
        raise InputError(f"{fault} ({error.strerror}). Copy or convert it again.") from error


def resample(blocks: Iterable[Floats], rate: int) -> Iterator[Floats]:
    def to_frame(block: Floats) -> av.AudioFrame:
        frame = av.AudioFrame.from_ndarray(block[None], "flt", "mono")
        frame.sample_rate = rate
        return frame

    return _to_blocks(map(to_frame, blocks))


def _open_container(name: str, file: BinaryIO) -> av.container.InputContainer:
    try:
        return av.open(file, "r", container_options=_ONLY_THESE_BYTES, metadata_errors="ignore")
    except av.FFmpegError as error:
        raise InputError(
            f"{name} is not a recording that samewise reads, or it is cut off. "
            "Give wav, flac, mp3, m4a, ogg, webm or a video. A playlist is not followed."
        ) from error


def _frames_of(name: str, container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
    if not isinstance(stream := container.streams.best("audio"), av.AudioStream):
        raise InputError(f"{name} has no sound. Give a recording, or a video with one.")
    return container.decode(stream)


def _to_blocks(frames: Iterable[av.AudioFrame]) -> Iterator[Floats]:
    """The rate or the channels may change on the way, as in files that were joined."""
    for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        # By default two channels would add up to more than either.
        resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE, _BLOCK_SAMPLES, {"rematrix_maxval": "1"}, threads=1)
        for frame in chain(alike, [None]):
            if frame:
                frame.pts = None  # Gaps and jumps in the clock are passed over.
            for block in resampler.resample(frame):
                yield np.array(block.to_ndarray()[0], np.float32)
