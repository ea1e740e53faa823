"""transformers' `response_template`, which says what opens and closes each field of a reply, and how to read it.

A checkpoint may have one in its tokenizer_config.json. The formats that samewise recognises are written as one too.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import regex

from samewise.errors import brief, first_line
from samewise.tokenization.conversation import REASONING_FIELDS
from samewise.tokenization.replies.contents import READERS, read_content

Part = Literal["content", "reasoning", "tool_calls"]

_PARTS: dict[str, Part] = {"content": "content", "tool_calls": "tool_calls"}
_PARTS |= dict.fromkeys(REASONING_FIELDS, "reasoning")
_PLACEHOLDER = regex.compile(r"\{([\w.]+)\}")


class Delimiter(NamedTuple):
    pattern: regex.Pattern[str]
    is_fixed: bool
    """Whether it is one text, whose match no later text can lengthen."""

    @classmethod
    def of(cls, entry: Mapping[str, Any], key: str) -> Self | None:
        """Under `key` is a text or a list of them, and under `key`_pattern a regular expression."""
        if key in entry:
            texts = [entry[key]] if isinstance(entry[key], str) else sorted(entry[key], key=len, reverse=True)
            return cls(regex.compile("|".join(map(regex.escape, texts))), len(texts) == 1)
        pattern = entry.get(f"{key}_pattern")
        return None if pattern is None else cls(regex.compile(pattern, regex.DOTALL), False)


@dataclass(frozen=True, eq=False)
class Region:
    part: Part
    open: Delimiter | None
    """None for the one that takes all the text outside the others."""
    close: Delimiter | None
    entry: Mapping[str, Any]

    @classmethod
    def of(cls, part: Part, entry: Mapping[str, Any]) -> Self:
        if entry.get("content", "text") not in READERS:
            raise ValueError(f"it has content of the kind {brief(entry['content'])}")
        return cls(part, Delimiter.of(entry, "open"), Delimiter.of(entry, "close"), entry)

    def read(self, text: str, captures: Mapping[str, Any]) -> Any:
        """`captures` are the named groups of its delimiters. A text that does not fit raises any of READ_ERRORS."""
        value = read_content(text, self.entry.get("content", "text"), self.entry.get("content_args", {}))
        if (shape := self.entry.get("transform")) is None:
            return value
        if self.entry.get("transform_each"):
            return [_filled(shape, {**captures, **item}) for item in value]
        return _filled(shape, {**captures, "content": value})

    def mentions(self, text: str) -> bool:
        patterns = [each.pattern.pattern for each in (self.open, self.close) if each]
        return any(text in each.replace("\\", "") for each in (*patterns, repr(self.entry.get("content_args"))))


READ_ERRORS = (ValueError, LookupError, TypeError, RecursionError, regex.error)


class ResponseTemplate(NamedTuple):
    regions: tuple[Region, ...]
    anchor: Delimiter | None
    """What starts a reply. The prompt may go on after it, and so open a region itself."""

    @classmethod
    def of(cls, given: Any) -> Self:
        """Raises ValueError. A field that a chat's message has no place for is left out, so its text is content."""
        try:
            if given.get("version", 1) != 1:
                raise ValueError(f"its version is {brief(given['version'])}")
            fields = given["fields"].items()
            regions = tuple(Region.of(_PARTS[name], entry) for name, entry in fields if name in _PARTS)
            return cls(regions, Delimiter.of(given, "start_anchor"))
        except (AttributeError, LookupError, TypeError, regex.error) as error:
            raise ValueError(f"{type(error).__name__}: {first_line(error)}") from error

    def opening(self, prompt: str) -> str:
        """The part of the reply that the prompt has written."""
        ends = [match.end() for match in self.anchor.pattern.finditer(prompt)] if self.anchor else []
        return prompt[ends[-1] :] if ends else ""


def _filled(shape: Any, names: Mapping[str, Any]) -> Any:
    """With the value of each placeholder, such as "{content.name}", in its place."""
    if isinstance(shape, dict):
        return {key: _filled(each, names) for key, each in shape.items()}
    if isinstance(shape, list):
        return [_filled(each, names) for each in shape]
    if not (isinstance(shape, str) and (match := _PLACEHOLDER.fullmatch(shape))):
        return shape
    value: Any = names
    for key in match[1].split("."):
        value = value[key]
    return value
