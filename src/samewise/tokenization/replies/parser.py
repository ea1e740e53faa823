"""The one parser of replies. It takes text in pieces of any size, and its result does not depend on the cuts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import regex

from samewise.outputs import FinishReason
from samewise.tokenization.replies.calls import ParsedCall, Schema, check_tags_closed, read_calls
from samewise.tokenization.replies.template import READ_ERRORS, Delimiter, Part, Region

# What looks like a call's end may lie within one of its strings, so each is tried. This bounds that work for a reply.
MOST_TRIES = 1 << 14
_WORDS = regex.compile(r"\w\s+\w")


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
    With `has_structure`, what follows the reasoning is either calls, or content that is kept to the letter.
    """

    def __init__(
        self,
        regions: Sequence[Region],
        schemas: Mapping[str, Schema],
        opening: str = "",
        *,
        has_structure: bool = False,
    ) -> None:
        self._schemas, self._text, self._prompt_end = schemas, opening, len(opening)
        self._is_verbatim = has_structure
        self._regions = [region for region in regions if region.open]
        self._outside = next((region for region in regions if not region.open), None)
        self._delimiters = [*(region.open for region in self._regions), self._outside.close if self._outside else None]
        # A template that marks all its content leaves nothing but marks outside.
        self._keeps_outside = bool(self._outside) or all(region.part != "content" for region in regions)
        self._position = 0
        """The text before it is dealt with, or lies in a call and is known not to end it."""
        self._inside: tuple[Region, regex.Match[str]] | None = None
        self._last_opened, self._tries = -1, 0
        self._last_mark = 0
        """Where the last delimiter ended, not counting those of calls that did not parse."""
        self._has_content = self._has_calls = False
        self._trimmers: dict[Part | None, _Trimmer] = {"content": _Trimmer(), "reasoning": _Trimmer()}
        self._delta = ReplyDelta()
        self._ending: FinishReason | None = None
        self.has_unread_call = False
        """Whether some text began as a call, and stayed content."""
        self.has_dropped_words = False
        """Whether more than marks lay outside the regions of a template that marks its content."""

    @property
    def is_in_reasoning(self) -> bool:
        return self._inside is not None and self._inside[0].part == "reasoning"

    def feed(self, text: str, ending: FinishReason | None = None) -> ReplyDelta:
        """The last piece comes with the reason why it is the last."""
        self._text += text
        self._delta, self._ending = ReplyDelta(), ending
        while self._step():
            pass
        if ending:
            self._delta.content += self._unwritten()
        return self._delta

    def _unwritten(self) -> str:
        """What was held back or passed over after the last delimiter, and proves to be content at the end."""
        rest = self._text[max(self._last_mark, self._prompt_end) :]
        if self._last_mark and (self._inside or not rest.strip()):
            return ""
        if self._keeps_outside:
            return self._trimmers["content"].held
        is_all_there_is = not (self._has_content or self._has_calls) and (self._ending == "stop" or not self._last_mark)
        self.has_dropped_words |= not is_all_there_is and bool(_WORDS.search(rest))
        return rest if is_all_there_is else ""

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
        self._last_opened = found.start
        region = self._regions[found.which] if found.which < len(self._regions) else None
        if region and not self._may_open(region, found.match):
            return True
        if not self._keeps_outside:
            self.has_dropped_words |= bool(
                _WORDS.search(self._text, max(self._last_mark, self._prompt_end), found.start)
            )
        self._position, self._inside = found.match.end(), (region, found.match) if region else None
        if not region or region.part != "tool_calls":
            self._last_mark = self._position
        return True

    def _may_open(self, region: Region, opening: regex.Match[str]) -> bool:
        """Otherwise the delimiter is ordinary text."""
        if region.part == "reasoning":
            return not (self._keeps_outside and self._has_content)
        if region.entry.get("only_known_names") and opening["name"] not in self._schemas:
            return False
        return not (self._is_verbatim and self._has_content)

    def _read_inside(self, region: Region) -> bool:
        found = self._find([region.close], self._position)
        self._write(region.part, found.start)
        if found.match:
            self._position = self._last_mark = found.match.end()
            self._inside = None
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
        half_closed = region.close and region.close.pattern.search(self._text, self._position, partial=True)
        end = half_closed.start() if half_closed and half_closed.partial else len(self._text)
        if self._ending == "length" or not self._take_calls(region, opening, end, None):
            self._inside, self._position, self.has_unread_call = None, opening.start(), True
            self._write("content", opening.end())
        return True

    def _take_calls(self, region: Region, opening: regex.Match[str], end: int, close: regex.Match[str] | None) -> bool:
        groups = (*opening.groupdict().items(), *(close.groupdict().items() if close else ()))
        try:
            value = region.read(self._text[opening.end() : end], {name: text for name, text in groups if text})
            calls = read_calls(value, self._schemas, has_types=region.entry.get("content") != "xml-inline")
            check_tags_closed(calls, self._schemas, region.entry.get("key_tag"))
        except READ_ERRORS:
            return False
        self._position = self._last_mark = close.end() if close else len(self._text)
        self._inside, self._has_calls, self._is_verbatim = None, True, False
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
        text, follows_mark = self._text[max(start, self._prompt_end) : end], self._last_mark > 0
        if part == "reasoning":
            self._delta.reasoning += trimmer.push(text, trims_start=follows_mark)
        else:
            text = text if self._is_verbatim else trimmer.push(text, trims_start=follows_mark)
            self._delta.content += text
            self._has_content |= bool(text)


def _end_of(found: _Found) -> int:
    return found.match.end() if found.match else found.start
