"""What a file says of its own length, by which a cut is known. FFmpeg mostly reads to the end without a word.

Its `duration` cannot be trusted in general, since it may be a guess from the file's size. Nor can its mark on a corrupt
packet, which the last one of a whole piped WAV has too.
"""

import os
import re
from typing import BinaryIO

import av

_RIFF_SLACK = 64  # Some writers count the header twice.
_LONGEST_OGG_PAGE = 27 + 255 + 255 * 255
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_MP3_FRAME_COUNT = re.compile(rb"(?:(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f]|VBRI.{10})(.{4})", re.DOTALL)
_MP3_SILENT_FRAMES = 4  # The header's, and the encoder's delay and padding, which the decoder drops.
_EXACT_DURATION = ("flac", "aiff", "au", "wv")


def lacks_bytes(file: BinaryIO, container: av.container.InputContainer) -> bool:
    head, size = _read(file, 0, 256), _size(file)
    if head.startswith(b"RIFF"):
        return _riff_size(head) > size + _RIFF_SLACK
    if head.startswith(b"RF64") and head[12:16] == b"ds64":
        return int.from_bytes(head[20:28], "little") > size + _RIFF_SLACK
    if "matroska" in container.format.name:
        return _matroska_size(head) > size
    if container.format.name == "ogg":
        return _ends_within_a_page(_read(file, max(size - _LONGEST_OGG_PAGE, 0), _LONGEST_OGG_PAGE))
    if "mp4" in container.format.name:
        last_packets = [stream.index_entries[-1] for stream in container.streams if len(stream.index_entries)]
        return any(packet.pos + packet.size > size for packet in last_packets)
    return False


def declared_seconds(file: BinaryIO, stream: av.AudioStream) -> float:
    """The least that a whole file decodes to, or 0 if it does not say."""
    kind = stream.container.format.name
    if kind == "mp3" and stream.rate:
        samples_in_frame = 1152 if stream.rate >= 32000 else 576
        return max(_mp3_frames(file) - _MP3_SILENT_FRAMES, 0) * samples_in_frame / stream.rate
    if kind in _EXACT_DURATION and stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return 0


def _riff_size(head: bytes) -> int:
    """What writes to a pipe cannot know the size, and puts 0, or about the largest signed or unsigned number."""
    size = int.from_bytes(head[4:8], "little")
    return 0 if any(abs(size - largest) < 1 << 17 for largest in (1 << 31, 1 << 32)) else size


def _matroska_size(head: bytes) -> int:
    """The first set bit of a number marks its width. All ones mean unknown, as in a browser's recording."""
    before, _, rest = head.partition(_MATROSKA_SEGMENT)
    if not rest or not rest[0]:
        return 0
    width = 9 - rest[0].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(rest[:width]) & unknown
    return 0 if size == unknown else len(before) + len(_MATROSKA_SEGMENT) + width + size


def _ends_within_a_page(tail: bytes) -> bool:
    """A page's 27th byte counts the sizes that follow. The flag for a stream's end is no help: recorders omit it."""
    if (start := tail.rfind(b"OggS\0")) < 0:
        return False
    page = tail[start:]
    return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])


def _mp3_frames(file: BinaryIO) -> int:
    """The first frame after any ID3 tag may hold a count in place of sound."""
    head, start = _read(file, 0, 10), 0
    if head.startswith(b"ID3"):
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:])))
    count = _MP3_FRAME_COUNT.search(_read(file, start, 64))
    return int.from_bytes(count[1]) if count else 0


def _read(file: BinaryIO, start: int, size: int) -> bytes:
    """FFmpeg reads the same file, and must find it where it left it."""
    position = file.tell()
    file.seek(start)
    data = file.read(size)
    file.seek(position)
    return data


def _size(file: BinaryIO) -> int:
    position, size = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(position)
    return size
