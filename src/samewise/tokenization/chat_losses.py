"""Finds what a template leaves out of the prompt.

Reading a template cannot tell that. So it runs again on a copy in which each text ends in a mark of its own, and
what is lost is what has no mark in that prompt.
"""

import json
import re
from collections.abc import Iterator, Mapping, Set
from functools import partial
from typing import Any, Literal, NamedTuple

from samewise.errors import Notice, brief, some
from samewise.tokenization.conversation import (
    REASONING_FIELDS,
    RESULT_ROLES,
    Message,
    Parts,
    as_text,
    function_of,
    with_function,
)

# Digits pass through every filter that changes case or escapes.
_MARK_START, _MARK_DIGITS = "739104628", 7
_MARK = re.compile(rf"{_MARK_START}\d{{{_MARK_DIGITS}}}")
_STRUCTURE = ("role", "content", "tool_calls", "tool_call_id", "type", "id")
_MOST_SHOWN = 8


class Loss(NamedTuple):
    kind: Literal["messages", "tool calls", "tools", "documents", "fields"]
    place: int
    """In the list of messages, of tools or of documents."""
    detail: str = ""

    @property
    def is_in_message(self) -> bool:
        return self.kind in ("messages", "tool calls")

    def __str__(self) -> str:
        return f"{self.kind if self.kind in ('tools', 'documents') else 'messages'}[{self.place}]{self.detail}"


class _UnprintablePart(dict[str, Any]):
    """A template that prints parts as Python objects has not understood them, so that counts as a loss."""

    def __repr__(self) -> str:
        return ""


class _BlankParts(Parts):
    """They have no text to lose. So they print as a mark, which must not be found."""

    mark = ""

    def __repr__(self) -> str:
        return self.mark


class MarkedChat:
    """`variables` is the marked copy of a template's variables. `words` are those of the template."""

    def __init__(self, variables: Mapping[str, Any], words: Set[str]) -> None:
        self._words = words
        self._marked: dict[str, tuple[Loss, str]] = {}
        self._unwanted: set[str] = set()
        self.variables = {**variables, "messages": [self._message(*each) for each in enumerate(variables["messages"])]}
        for kind in ("tools", "documents"):
            if variables[kind]:
                self.variables[kind] = [
                    self._item(item, Loss(kind, place, _title(item))) for place, item in enumerate(variables[kind])
                ]

    def lost_marks(self, marked_prompt: str) -> list[Loss]:
        sound = set(_MARK.findall(marked_prompt)) ^ self._unwanted
        return list(dict.fromkeys(loss for mark, (loss, _) in self._marked.items() if mark not in sound))

    def lost_texts(self, prompt: str) -> list[Loss]:
        """For a template that takes no marked copy. One text can stand in for an equal one here."""
        return list(dict.fromkeys(loss for loss, text in self._marked.values() if not _shows(prompt, text)))

    def _mark(self, loss: Loss, text: str = "") -> str:
        mark = f"{_MARK_START}{len(self._marked):0{_MARK_DIGITS}}"
        self._marked[mark] = loss, text
        return mark

    def _value(self, value: Any, loss: Loss) -> Any:
        """Of the same type. What is empty cannot be lost, and stays empty."""
        if isinstance(value, str):
            return value + self._mark(loss, value) if value.strip() else value
        if isinstance(value, Parts) and not as_text(value).strip():
            blank = _BlankParts(value)
            blank.mark = self._mark(loss)
            self._unwanted.add(blank.mark)
            return blank
        if isinstance(value, Parts):
            return Parts(_UnprintablePart(part, text=self._value(part["text"], loss)) for part in value)
        if isinstance(value, dict) and value:
            return {**value, self._mark(loss): ""}
        if isinstance(value, list) and value:
            return [*value, self._mark(loss)]
        return int(self._mark(loss)) if isinstance(value, int | float) else value

    def _message(self, place: int, message: Message) -> Message:
        marked = dict(message)
        if "content" in message:
            marked["content"] = self._value(message["content"], Loss("messages", place, f" ({brief(message['role'])})"))
        if "tool_calls" in message:
            marked["tool_calls"] = [
                self._call(call, Loss("tool calls", place, f".tool_calls[{number}]{_title(call)}"))
                for number, call in enumerate(message["tool_calls"])
            ]
        for field in filter(partial(self._should_show, message), message):
            marked[field] = self._value(message[field], Loss("fields", place, f"[{brief(field)}]"))
        return marked | dict.fromkeys(_aliases(message), marked.get("reasoning_content"))

    def _should_show(self, message: Message, field: str) -> bool:
        """A speaker's name and reasoning should. Any other field may be a switch, if the template names it."""
        if field in _STRUCTURE or field in _aliases(message) or not message[field]:
            return False
        if field == "name":
            return message["role"] not in RESULT_ROLES
        return field in REASONING_FIELDS or field not in self._words

    def _call(self, call: dict[str, Any], loss: Loss) -> dict[str, Any]:
        function = function_of(call)
        marked: dict[str, Any] = {
            key: self._value(function[key], loss) for key in ("name", "arguments") if key in function
        }
        return with_function(call, marked)

    def _item(self, item: dict[str, Any], loss: Loss) -> dict[str, Any]:
        """Templates differ in which texts they show. Any will do for a tool, but a document needs its body."""
        texts = {key: text for key, text in function_of(item).items() if isinstance(text, str) and key != "type"}
        if not texts:
            return item
        if loss.kind == "documents":
            body = max(texts, key=lambda key: (key == "text", key != "title", len(texts[key])))
            texts = {body: texts[body]}
        mark = self._mark(loss, next(iter(texts.values())))
        return with_function(item, {key: text + mark for key, text in texts.items()})


def describe(losses: list[Loss]) -> Iterator[Notice]:
    for kind in dict.fromkeys(loss.kind for loss in losses):
        shown = some((loss for loss in losses if loss.kind == kind), _MOST_SHOWN)
        yield Notice("no_effect", f"The chat template leaves out these {kind}, so the model never sees them: {shown}.")


def _aliases(message: Message) -> list[str]:
    """The other fields that hold its reasoning_content."""
    return [name for name in REASONING_FIELDS[1:] if name in message and message[name] == message["reasoning_content"]]


def _title(item: dict[str, Any]) -> str:
    title = function_of(item).get("name") or item.get("title")
    return f" ({brief(title)})" if title else ""


def _shows(prompt: str, text: str) -> bool:
    return text.strip() in prompt or json.dumps(text.strip(), ensure_ascii=False)[1:-1] in prompt
