"""The one parser of replies. It takes text in pieces of any size, and its result does not depend on the cuts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import regex

from samewise.outputs import FinishReason
from samewise.tokenization.replies.calls import ParsedCall, Schema, read_calls
from samewise.tokenization.replies.template import READ_ERRORS, Delimiter, Part, Region

# What looks like a call's end may lie within one of its strings, so each is tried. This bounds that work for a reply.
MOST_TRIES = 1 << 14


@dataclass
class ReplyDelta:
    content: str = ""
    reasoning: str = ""
    calls: list[ParsedCall] = field(default_factory=list)


class _Found(NamedTuple):
    start: int
    """Of the first delimiter, or of text that may yet become one. With neither, the end of the text."""
    match: regex.Match[str] | None = None
    which: int = 0


class _Trimmer:
    """Holds white space back until text follows, since beside a delimiter it belongs to the format."""

    def __init__(self) -> None:
        self.held, self.has_begun = "", False

    def push(self, text: str, *, trims_start: bool) -> str:
        text = self.held + text
        settled = text.rstrip()
        self.held = text[len(settled) :]
        is_start, self.has_begun = not self.has_begun, self.has_begun or bool(settled)
        return settled.lstrip() if is_start and trims_start else settled


class ReplyParser:
    """Content and reasoning come out as they arrive. A call comes whole, since until its end it may be just text.

    `schemas` has the parameters of each tool. `opening` is the start of the reply that the prompt has written.
    """

    def __init__(self, regions: Sequence[Region], schemas: Mapping[str, Schema], opening: str = "") -> None:
        self._schemas, self._text, self._prompt_end = schemas, opening, len(opening)
        self._regions = [region for region in regions if region.open]
        self._outside = next((region for region in regions if not region.open), None)
        self._delimiters = [*(region.open for region in self._regions), self._outside.close if self._outside else None]
        # A template that marks all its content leaves nothing but marks outside.
        self._keeps_outside = bool(self._outside) or all(region.part != "content" for region in regions)
        self._position = 0
        """The text before it is dealt with, or lies in a call and is known not to end it."""
        self._inside: tuple[Region, regex.Match[str]] | None = None
        self._last_opened, self._has_delimiter, self._tries = -1, False, 0
        self._trimmers: dict[Part | None, _Trimmer] = {"content": _Trimmer(), "reasoning": _Trimmer()}
        self._delta = ReplyDelta()
        self._ending: FinishReason | None = None
        self.has_unread_call = False
        """Whether some text began as a call, and stayed content."""

    def feed(self, text: str, ending: FinishReason | None = None) -> ReplyDelta:
        """The last piece comes with the reason why it is the last."""
        self._text += text
        self._delta, self._ending = ReplyDelta(), ending
        while self._step():
            pass
        if ending and not self._has_delimiter:
            unwritten = self._trimmers["content"].held if self._keeps_outside else self._text[self._prompt_end :]
            self._delta.content += unwritten
        return self._delta

    def _step(self) -> bool:
        """Goes past the next delimiter, if there is one yet."""
        if not self._inside:
            return self._read_outside()
        region, opening = self._inside
        return self._read_call(region, opening) if region.part == "tool_calls" else self._read_inside(region)

    def _read_outside(self) -> bool:
        # An empty delimiter must not open the same place again and again.
        found = self._find(self._delimiters, max(self._position, self._last_opened + 1))
        self._write((self._outside.part if self._outside else "content") if self._keeps_outside else None, found.start)
        if not found.match:
            return False
        self._position, self._last_opened = found.match.end(), found.start
        if found.which < len(self._regions):
            self._inside = self._regions[found.which], found.match
        self._has_delimiter |= not self._inside or self._inside[0].part != "tool_calls"
        return True

    def _read_inside(self, region: Region) -> bool:
        found = self._find([region.close], self._position)
        self._write(region.part, found.start)
        if found.match:
            self._position, self._inside = found.match.end(), None
        return bool(found.match)

    def _read_call(self, region: Region, opening: regex.Match[str]) -> bool:
        while (found := self._find([region.close], self._position)).match and self._tries < MOST_TRIES:
            self._tries += 1
            if self._take_calls(region, opening, found.start, found.match):
                return True
            self._position = found.start + 1
        if not self._ending:
            self._position = max(self._position, found.start)
            return False
        # A model may end its turn without closing the call. One that was cut off may lack arguments.
        if self._ending == "length" or not self._take_calls(region, opening, len(self._text), None):
            self._inside, self._position, self.has_unread_call = None, opening.start(), True
            self._write("content", opening.end())
        return True

    def _take_calls(self, region: Region, opening: regex.Match[str], end: int, close: regex.Match[str] | None) -> bool:
        groups = (*opening.groupdict().items(), *(close.groupdict().items() if close else ()))
        try:
            value = region.read(self._text[opening.end() : end], {name: text for name, text in groups if text})
            calls = read_calls(value, self._schemas, has_types=region.entry.get("content") != "xml-inline")
        except READ_ERRORS:
            return False
        self._position, self._inside, self._has_delimiter = close.end() if close else end, None, True
        self._delta.calls += calls if self._position > self._prompt_end else []
        return True

    def _find(self, delimiters: Iterable[Delimiter | None], start: int) -> _Found:
        text, is_whole = self._text, self._ending is not None
        candidates = [_Found(len(text))]
        for index, delimiter in enumerate(delimiters):
            if start > len(text) or not delimiter:
                continue
            if match := delimiter.pattern.search(text, start, partial=not is_whole):
                # `$` also matches before a last line break.
                may_grow = not delimiter.is_fixed and match.end() >= len(text) - text.endswith("\n")
                is_sure = is_whole or not (match.partial or may_grow)
                candidates.append(_Found(match.start(), match if is_sure else None, index))
        # At one place, what may yet match must be waited for, and then the longest wins.
        return min(candidates, key=lambda each: (each.start, bool(each.match) != is_whole, -_end_of(each)))

    def _write(self, part: Part | None, end: int) -> None:
        start, self._position = self._position, end
        if part not in self._trimmers:
            return
        trimmer = self._trimmers[part]
        # Where the prompt has begun this part, the reply's first space belongs to the text.
        trimmer.has_begun |= bool(self._text[start : min(end, self._prompt_end)].strip())
        text = trimmer.push(self._text[max(start, self._prompt_end) : end], trims_start=self._has_delimiter)
        if part == "reasoning":
            self._delta.reasoning += text
        else:
            self._delta.content += text


def _end_of(found: _Found) -> int:
    return found.match.end() if found.match else found.start
