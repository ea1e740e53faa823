"""The forms in which a transcript is written. Each one's name is also its file's ending."""

import json
import re
from collections.abc import Iterable

from samewise.errors import InputError, brief
from samewise.outputs import Transcription, to_jsonable
from samewise.protocols.subtitles import to_srt, to_vtt

FORMATS = ("txt", "json", "srt", "vtt")
SUBTITLES = {"srt": to_srt, "vtt": to_vtt}
_SPELLINGS = {"text": ["txt"], "all": FORMATS}


def read_formats(given: Iterable[str]) -> list[str]:
    """Each value may list several."""
    words = re.split(r"\s*,\s*", ",".join(given).strip().lower())
    formats = [name for word in words for name in _SPELLINGS.get(word, [word.removeprefix(".")])]
    if unknown := [name for name in formats if name not in FORMATS]:
        raise InputError(f"--format is {brief(unknown[0])}, but must be {', '.join(FORMATS)} or all.")
    return list(dict.fromkeys(formats))


def render(transcription: Transcription, form: str, file: str) -> str:
    if form in SUBTITLES:
        return SUBTITLES[form](transcription)
    if form == "txt":
        return "".join(f"{text}\n" for segment in transcription.segments if (text := segment.text.strip()))
    line = json.dumps({"file": file, **to_jsonable(transcription)}, ensure_ascii=False, allow_nan=False)
    return line.encode(errors="backslashreplace").decode() + "\n"  # A file's name need not be Unicode.
