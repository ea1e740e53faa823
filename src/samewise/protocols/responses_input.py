"""The items and tools of a request to the Responses API, as a chat's."""

from typing import Any

from samewise.errors import InputError, brief
from samewise.protocols.dialect import Json

_KINDS = ("message", "function_call", "function_call_output", "reasoning")


def as_messages(instructions: str | None, given: Any) -> list[Json]:
    """The reasoning, the text and the calls of one turn are separate items, and become one message."""
    if not isinstance(given, str | list) or given == []:
        raise InputError(f"input is {brief(given)}, but must be a text or a list of items.")
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for place, item in enumerate([{"role": "user", "content": given}] if isinstance(given, str) else given):
        kind = item.get("type") or "message" if isinstance(item, dict) else None
        if kind not in _KINDS:
            stored = " samewise stores nothing, so send the item itself." * (kind == "item_reference")
            raise InputError(
                f"input[{place}] is {brief(item)}, but must have one of the types {', '.join(_KINDS)}.{stored}"
            )
        if kind == "function_call_output":
            call_id, output = (_need(item, key, place) for key in ("call_id", "output"))
            messages.append({"role": "tool", "tool_call_id": call_id, "content": output, **_name_of(call_id, messages)})
        elif kind == "function_call":
            function = {key: _need(item, key, place) for key in ("name", "arguments")}
            call = {"id": _need(item, "call_id", place), "type": "function", "function": function}
            _turn(messages).setdefault("tool_calls", []).append(call)
        elif kind == "reasoning":
            if text := _joined(item.get("content") or item.get("summary") or [], place):
                _turn(messages, "reasoning", "content", "tool_calls")["reasoning"] = text
        elif item.get("role") == "assistant":
            _turn(messages, "content", "tool_calls")["content"] = _joined(_need(item, "content", place), place)
        else:
            messages.append({key: _need(item, key, place) for key in ("role", "content")})
    return messages


def as_chat_tools(tools: list[Any]) -> list[Any]:
    """The template then sees what it would in a chat completion."""

    def wrapped(tool: Any) -> Any:
        if not isinstance(tool, dict) or tool.get("type") != "function" or "function" in tool:
            return tool
        return {
            "type": "function",
            "function": {key: value for key, value in tool.items() if key != "type" and value is not None},
        }

    return list(map(wrapped, tools))


def _need(item: Json, key: str, place: int) -> Any:
    if item.get(key) is None:
        raise InputError(f"input[{place}] has no {key}.")
    return item[key]


def _turn(messages: list[Json], *later_parts: str) -> Json:
    """The assistant's message that an item goes into. It is a new one if the last has any of these parts already."""
    if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, later_parts)):
        messages.append({"role": "assistant"})
    return messages[-1]


def _name_of(call_id: Any, messages: list[Json]) -> Json:
    """Some templates name the function in its result."""
    calls = (call for message in reversed(messages) for call in message.get("tool_calls", ()))
    return next(({"name": call["function"]["name"]} for call in calls if call["id"] == call_id), {})


def _joined(content: Any, place: int) -> str:
    if isinstance(content, str):
        return content
    if not (isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content)):
        raise InputError(
            f"The content of input[{place}] is {brief(content)}, but must be a text or a list of text parts."
        )
    return "".join(part["text"] for part in content)
