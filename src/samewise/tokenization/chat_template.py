"""Renders conversations with a model's Jinja template, in the surroundings that transformers gives it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from samewise.errors import InputError, brief, first_line

_END_MARK = "SAMEWISE_END_OF_MESSAGE"


class _GenerationTag(Extension):
    """Marks the assistant's words for trainers. Here it only renders them."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _raise, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    return sandbox.from_string(template)


def render(template: str, conversation: Any, variables: Mapping[str, Any], *, continue_final_message: bool) -> str:
    messages = read_messages(conversation)
    if continue_final_message:
        # The space shows whether the template trims a message.
        messages[-1]["content"] = f"{messages[-1].get('content') or ''}{_END_MARK} "
    try:
        text = _compile(template).render({"tools": None, "documents": None, **variables, "messages": messages})
    except Exception as error:  # A template can raise whatever Python can.
        raise InputError(
            f"The chat template failed ({first_line(error)}). Change the messages or the template."
        ) from error
    if not continue_final_message:
        return text
    before, mark, after = text.rpartition(_END_MARK)
    if not mark:
        raise InputError("The chat template leaves out the final message. Leave out continue_final_message.")
    return before if after.startswith(" ") else before.rstrip()


def read_messages(conversation: Any) -> list[dict[str, Any]]:
    """Copies, with each content as one text."""
    if not isinstance(conversation, list | tuple) or not conversation:
        raise InputError(
            f'A conversation is a list such as [{{"role": "user", "content": "Hi"}}], not {brief(conversation)}.'
        )
    messages = []
    for message in conversation:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f"A message is a dict with a role and a content, not {brief(message)}.")
        content = message.get("content")
        if isinstance(content, list | tuple):
            content = _join_parts(content)
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise InputError(f"A message's content is a text or a list of text parts, not {brief(content)}.")
        messages.append({**message, "content": content})
    return messages


def _join_parts(parts: Sequence[Any]) -> str:
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    for part, text in zip(parts, texts, strict=True):
        if not isinstance(text, str):
            raise InputError(
                f'samewise takes only text parts, such as {{"type": "text", "text": "Hi"}}, not {brief(part)}.'
            )
    return "\n".join(map(str, texts))
