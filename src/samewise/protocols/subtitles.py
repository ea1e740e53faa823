"""A transcription as SubRip or WebVTT. Cues have text and a length, never overlap, and end within the recording."""

import html
import re
from dataclasses import dataclass
from itertools import zip_longest

from samewise.outputs import Transcription

_UNTIMED_CUE_MS = 1000
# SubRip has no escapes. An invisible joiner keeps a player from reading an arrow, a tag or a style in the text.
_WITHIN_SRT_MARKUP = re.compile(r"(?<=-)(?=>)|(?<=<)(?=[^>]*>)|(?<=\{)(?=\\|[A-Za-z]:)")
_WORD_JOINER = "\u2060"


@dataclass
class _Cue:
    """Times are milliseconds."""

    start: int
    end: int
    text: str

    def times(self, decimal_mark: str) -> str:
        return f"{_clock(self.start, decimal_mark)} --> {_clock(self.end, decimal_mark)}"

    @property
    def line(self) -> str:
        """A blank line would end the cue, and some players stop at a NUL."""
        return " ".join(self.text.split()).replace("\0", "\ufffd")


def to_srt(transcription: Transcription) -> str:
    return "".join(
        f"{number}\n{cue.times(',')}\n{_WITHIN_SRT_MARKUP.sub(_WORD_JOINER, cue.line)}\n\n"
        for number, cue in enumerate(_cues(transcription), 1)
    )


def to_vtt(transcription: Transcription) -> str:
    cues = (f"{cue.times('.')}\n{html.escape(cue.line, quote=False)}\n\n" for cue in _cues(transcription))
    return "WEBVTT\n\n" + "".join(cues)


def _cues(transcription: Transcription) -> list[_Cue]:
    """The model's times may be equal, run backwards or pass the recording's end. Its text is kept all the same."""
    duration = max(round(1000 * transcription.duration), 1)
    segments = [
        _Cue(min(round(1000 * each.start), duration), min(round(1000 * each.end), duration), each.text)
        for each in transcription.segments
        if each.text.strip()
    ]
    cues: list[_Cue] = []
    unplaced = ""
    for segment, following in zip_longest(segments, segments[1:]):
        free_from = cues[-1].end if cues else 0
        start, end = max(segment.start, free_from), segment.end
        if end <= start:  # It gets what room its neighbours leave.
            end = min(start + _UNTIMED_CUE_MS, following.start if following else duration)
            start = max(end - _UNTIMED_CUE_MS, free_from)
        if start < end:
            cues.append(_Cue(start, end, unplaced + segment.text))
            unplaced = ""
        elif cues:
            cues[-1].text += segment.text
        else:
            unplaced += segment.text
    return cues


def _clock(milliseconds: int, decimal_mark: str) -> str:
    seconds, fraction = divmod(milliseconds, 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{decimal_mark}{fraction:03}"
