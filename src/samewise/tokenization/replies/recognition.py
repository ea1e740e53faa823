"""Which formats a chat template teaches its model."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import regex

from samewise.errors import InputError
from samewise.tokenization.chat_prompt import render_chat
from samewise.tokenization.replies.calls import ParsedCall
from samewise.tokenization.replies.formats import REASONING_FORMATS, ReasoningFormat, ToolFormat
from samewise.tokenization.replies.parser import ReplyParser

_QUESTION, _CALL = "Which way is north?", ParsedCall("find_way", json.dumps({"goal": "north"}))
_PARAMETERS = {
    "type": "object",
    "properties": {"goal": {"type": "string", "description": "Where"}},
    "required": ["goal"],
}
_TOOL = {"type": "function", "function": {"name": _CALL.name, "description": "Finds it.", "parameters": _PARAMETERS}}
_ID = "abcde1234"
_CONVERSATION = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": "", "tool_calls": [{"id": _ID, "type": "function", "function": _CALL._asdict()}]},
    {"role": "tool", "name": _CALL.name, "tool_call_id": _ID, "content": "Up"},
]


def reasoning_format_of(template: str) -> ReasoningFormat | None:
    return next((each for each in REASONING_FORMATS if each.open in template or each.close in template), None)


def tool_format_of(template: str, prompt: str, candidates: Sequence[ToolFormat]) -> ToolFormat | None:
    """The one in which the template writes a past call. If it writes none, the one that the prompt asks for."""
    asked = (each for each in candidates if each.instruction and regex.search(each.instruction, prompt))
    return _format_of_past_calls(template, tuple(candidates)) or next(asked, None)


@lru_cache(maxsize=16)
def _format_of_past_calls(template: str, candidates: tuple[ToolFormat, ...]) -> ToolFormat | None:
    style: dict[str, Any] = {"documents": None, "add_generation_prompt": False, "continue_final_message": False}
    try:
        text, _ = render_chat(
            template, _CONVERSATION, {"bos_token": "", "eos_token": ""}, tools=[_TOOL], variables={}, **style
        )
    except InputError:
        return None
    reply, schemas = text.rpartition(_QUESTION)[2], {_CALL.name: _PARAMETERS}
    return next(
        (each for each in candidates if _CALL in ReplyParser([each.region], schemas).feed(reply, "stop").calls), None
    )
