"""Decodes and resamples with PyAV, which brings its own FFmpeg."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby
from typing import BinaryIO

import av

from samewise.audio.cuts import declared_seconds, lacks_bytes
from samewise.audio.samples import BLOCK_SECONDS, MOST_CHANNELS, RATES, to_mono
from samewise.audio.spectrogram import SAMPLE_RATE, Floats
from samewise.errors import InputError

_BLOCK_SAMPLES = BLOCK_SECONDS * SAMPLE_RATE
_MOST_GATHERED_SAMPLES = 1 << 20
_SLACK_SECONDS = 0.01
# Containers that hold their own sound. Playlists and the like, which name other files or addresses, are left out.
_CONTAINERS = "wav,w64,aiff,au,caf,flac,mp3,aac,ac3,eac3,amr,ogg,mov,matroska,avi,asf,flv,mpeg,mpegts,nistsphere,wv"


def decode(name: str, open_file: Callable[[], BinaryIO]) -> Iterator[Floats]:
    try:
        with open_file() as file:
            if not file.read(1):
                raise InputError(f"{name} is empty. Record or copy it again.")
            file.seek(0)
            with _open_container(name, file) as container:
                yield from _to_blocks(_frames_of(name, file, container))
    except av.FFmpegError as error:
        raise _damaged(name, f"FFmpeg says: {error.strerror}") from error
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the file and its permissions.") from error


def stated_seconds(name: str, open_file: Callable[[], BinaryIO]) -> float:
    """0 if the file does not say, or has a fault, which `decode` will name."""
    with suppress(InputError, OSError, av.FFmpegError), open_file() as file, _open_container(name, file) as container:
        stream = _choose_stream(name, container)
        if container.format.name.startswith(("ogg", "mov")) and stream.duration and stream.time_base:
            return float(stream.duration * stream.time_base)
        return declared_seconds(file, stream)
    return 0


def resample(blocks: Iterable[Floats], rate: int) -> Iterator[Floats]:
    def to_frame(block: Floats) -> av.AudioFrame:
        frame = av.AudioFrame.from_ndarray(block[None], "flt", "mono")
        frame.sample_rate = rate
        return frame

    return _to_blocks(map(to_frame, blocks))


def _open_container(name: str, file: BinaryIO) -> av.container.InputContainer:
    """FFmpeg gets no name, whose ending would sway its choice of format."""
    source: BinaryIO | str = file
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    # Through Python, PyAV would print a traceback for each wild seek in a damaged file.
    if isinstance(file, io.FileIO):
        source, options = "fd:", options | {"protocol_whitelist": "fd", "fd": str(file.fileno())}
    try:
        return av.open(source, "r", container_options=options, metadata_errors="ignore")
    except av.FFmpegError as error:
        raise InputError(
            f"{name} is not a recording that samewise reads, or it is cut off. "
            "Give wav, flac, mp3, m4a, ogg, webm or a video. A playlist is not followed."
        ) from error


def _damaged(name: str, sign: str | None) -> InputError:
    return InputError(f"{name} is cut off or damaged ({sign}). Copy it again, or save what is left with ffmpeg.")


def _frames_of(name: str, file: BinaryIO, container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
    if lacks_bytes(file, container):
        raise _damaged(name, "it ends sooner than it says")
    stream = _choose_stream(name, container)
    declared, seconds = declared_seconds(file, stream), 0.0
    for packet in container.demux(stream):
        for frame in _decode_packet(packet):
            if frame.sample_rate not in RATES or frame.layout.nb_channels > MOST_CHANNELS:
                raise InputError(
                    f"{name} has {frame.layout.nb_channels} channels at {frame.sample_rate} Hz, and samewise reads up "
                    f"to {MOST_CHANNELS}, at {RATES[0]} to {RATES[-1]} Hz. Convert it."
                )
            seconds += frame.samples / frame.sample_rate
            yield frame
    if seconds < declared - _SLACK_SECONDS:
        raise _damaged(name, f"it declares {declared:.1f} seconds, and holds {seconds:.1f}")


def _choose_stream(name: str, container: av.container.InputContainer) -> av.AudioStream:
    """The track that a player would take."""
    if not (tracks := container.streams.audio):
        raise InputError(f"{name} has no sound. Give a recording, or a video with one.")
    stream = container.streams.best("audio") or tracks[0]
    if not isinstance(stream, av.AudioStream) or not stream.codec_context:
        raise InputError(f"{name} is damaged, or its sound has a codec that PyAV lacks. Convert it to wav or flac.")
    for other in container.streams:
        if other.index != stream.index:
            other.discard = av.stream.Discard.all  # Most containers then skip a video's pictures unread.
    return stream


def _decode_packet(packet: "av.Packet[av.AudioStream]") -> list[av.AudioFrame]:
    try:
        return packet.decode()
    except av.InvalidDataError:
        # Whole MP3s have tags and pictures after their frames, and also between them if they were joined.
        if packet.stream.container.format.name == "mp3":
            return []
        raise


def _gathered(frames: Iterable[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Into longer ones. Each call of PyAV's resampler is slow, and may swallow a Ctrl-C that comes during it."""
    fifo = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # Gaps and jumps in the clock are passed over.
        fifo.write(frame)
        enough = min(BLOCK_SECONDS * frame.sample_rate, _MOST_GATHERED_SAMPLES // frame.layout.nb_channels)
        if fifo.samples >= enough and (gathered := fifo.read()):
            yield gathered
    if rest := fifo.read():
        yield rest


def _to_blocks(frames: Iterable[av.AudioFrame]) -> Iterator[Floats]:
    """The rate or the channels may change on the way, as in files that were joined."""
    for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        # FFmpeg's own mix to mono would drop some channels, and knows only some layouts.
        resampler = av.AudioResampler("flt", None, SAMPLE_RATE, _BLOCK_SAMPLES, threads=1)
        for frame in chain(_gathered(alike), [None]):
            for block in resampler.resample(frame):
                yield to_mono(block.to_ndarray().reshape(block.samples, -1))
