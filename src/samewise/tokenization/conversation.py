"""Checks a user's messages, tools and documents, and copies them into the plain data that a template reads."""

import dataclasses
import inspect
import json
import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from samewise.errors import InputError, brief, first_line
from samewise.settings.kinds import to_python

Message = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
"""Templates and clients have three names for one thing."""
RESULT_ROLES = ("tool", "ipython", "function")

_MAX_DEPTH = 100
_PART_TYPE = re.compile(r"(input_|output_)?(text|image|audio|video|file)(_url)?")


class ParsedArguments(dict[str, Any]):
    """A tool call's arguments that came as JSON, as OpenAI's clients send them. It prints as that text."""

    def __init__(self, arguments: Mapping[str, Any], text: str) -> None:
        super().__init__(arguments)
        self._text = text

    def __repr__(self) -> str:
        return self._text


class Parts(list[Any]):
    """A content that is a list of text parts. A tool's result may be any other list."""


def plain(value: Any, depth: int = 0) -> Any:
    """Dataclasses and pydantic's models, such as the replies of OpenAI's client, become dicts."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if depth > _MAX_DEPTH:
        raise InputError(f"A chat's data is nested more than {_MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(value, str):
        return str.__str__(value)  # An enum would print its name.
    if isinstance(value, type):
        return value
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "model_dump"):
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {key: plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    return to_python(value)


def function_of(item: dict[str, Any]) -> dict[str, Any]:
    """Where a tool or a call has its name. OpenAI's form wraps that, and others do not."""
    function = item.get("function")
    return function if isinstance(function, dict) else item


def with_function(item: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    function = function_of(item)
    return {**item, **changes} if function is item else {**item, "function": {**function, **changes}}


def read_messages(conversation: Any) -> list[Message]:
    if not isinstance(conversation, list | tuple) or not conversation:
        raise InputError(
            f'A conversation is a list such as [{{"role": "user", "content": "Hi"}}], not {brief(conversation)}.'
        )
    return [_read_message(plain(message)) for message in conversation]


def read_dicts(name: str, items: Any, example: str) -> list[dict[str, Any]]:
    items = plain(items)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError(f"{name} is a list such as [{example}], not {brief(items)}.")
    return items


def read_tools(tools: Any) -> list[dict[str, Any]]:
    if isinstance(tools, list | tuple):
        tools = [_schema_of(tool) if inspect.isroutine(tool) else tool for tool in tools]
    return read_dicts("tools", tools, '{"type": "function", "function": {"name": "f"}}')


def as_text(content: Any) -> str:
    if isinstance(content, Parts):
        return "\n".join(part["text"] for part in content)
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)


def _read_message(given: Any) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise InputError(f"A message is a dict with a role and a content, not {brief(given)}.")
    # Clients send every field, most as null, and templates ask only whether a field is there.
    message = {key: value for key, value in given.items() if value is not None}
    role, content = message["role"], message.get("content")
    is_result = role in RESULT_ROLES
    if isinstance(content, list) and (not is_result or any(map(_is_part, content))):
        message["content"] = Parts(map(_read_part, content))
    elif not (isinstance(content, str) or is_result or (content is None and role != "user")):
        raise InputError(f"A message's content is a text or a list of text parts, not {brief(content)}.")
    if "tool_calls" in message:
        calls = read_dicts("tool_calls", message["tool_calls"], '{"function": {"name": "f", "arguments": {}}}')
        message["tool_calls"] = list(map(_read_call, calls))
    if reasoning := [message[field] for field in REASONING_FIELDS if field in message]:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    return message


def _is_part(item: Any) -> bool:
    return isinstance(item, dict) and bool(_PART_TYPE.fullmatch(str(item.get("type"))))


def _read_part(part: Any) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, dict) and isinstance(part.get("text"), str) and str(part.get("type", "text")).endswith("text"):
        return {**part, "type": "text"}
    raise InputError(f'samewise takes only text parts, such as {{"type": "text", "text": "Hi"}}, not {brief(part)}.')


def _read_call(call: dict[str, Any]) -> dict[str, Any]:
    """Most templates encode the arguments themselves, and would encode a text twice."""
    if not isinstance(text := function_of(call).get("arguments"), str):
        return call
    try:
        arguments = json.loads(text or "{}")
    except (ValueError, RecursionError):
        return call  # A model may have written anything.
    return with_function(call, {"arguments": ParsedArguments(arguments, text)}) if isinstance(arguments, dict) else call


def _schema_of(function: Any) -> Any:
    name = brief(getattr(function, "__name__", function))
    if not find_spec("transformers"):
        raise InputError(
            f"The tool {name} is a function, and transformers is what describes one. "
            "Give its JSON schema, or pip install transformers."
        )
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # Its own kinds, and whatever a type hint raises.
        raise InputError(
            f"The tool {name} cannot be described ({first_line(error)}). "
            "Give it type hints and a docstring with an Args section, or give its JSON schema."
        ) from error
