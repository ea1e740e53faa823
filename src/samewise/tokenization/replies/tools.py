"""A chat's `tools` and `tool_choice`, as the calls that its reply may make."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex

from samewise.errors import InputError, brief, some, suggestion
from samewise.settings.kinds import FLAG
from samewise.tokenization.conversation import function_of, plain, read_tools
from samewise.tokenization.replies.calls import Schema

MAX_TOOLS = 1024
_NAME = regex.compile(r"[\w.:/-]{1,256}")  # None of these has a meaning in any format.
_CHOICES = 'none, auto, required or {"type": "function", "function": {"name": NAME}}'


class Tool(NamedTuple):
    name: str
    parameters: Schema
    is_held: bool
    """Whether a grammar holds its calls to the schema."""


@dataclass(frozen=True)
class ToolUse:
    tools: tuple[Tool, ...]
    is_required: bool
    is_parallel: bool
    is_asked_for: bool
    """Whether `tool_choice` was given. A program that leaves it out may be reading the calls in the text by itself."""

    def __hash__(self) -> int:
        return hash(tuple(tool.name for tool in self.tools))

    def __eq__(self, other: object) -> bool:
        """To a grammar, the order of a schema's keys matters, and 1 is not true."""
        return isinstance(other, ToolUse) and repr(self) == repr(other)

    @property
    def schemas(self) -> Mapping[str, Schema]:
        return {tool.name: tool.parameters for tool in self.tools}

    @property
    def needs_grammar(self) -> bool:
        return any(tool.is_held for tool in self.tools)


def read_tool_use(tools: Any, tool_choice: Any, parallel_tool_calls: Any) -> ToolUse | None:
    """None if the reply is not to be read for calls."""
    is_parallel = parallel_tool_calls is None or FLAG.parse("parallel_tool_calls", parallel_tool_calls)
    given, name = read_tools(tools or []), _chosen_name(plain(tool_choice))
    is_required = bool(name) or tool_choice == "required"
    if is_required and not given:
        raise InputError("tool_choice asks for a call, but there are no tools. Give them, or leave it out.")
    if tool_choice == "none" or not given:
        return None
    try:
        read = _read_each(given, is_required)
    except InputError:
        if tool_choice is None:  # They are then only data for the template, which may take any.
            return None
        raise
    if name and name not in read:
        raise InputError(f"tool_choice names {brief(name)}, but the tools are {some(read)}.{suggestion(name, read)}")
    chosen = (read[name],) if name else tuple(read.values())
    return ToolUse(chosen, is_required, is_parallel and not name, tool_choice is not None)


def _chosen_name(choice: Any) -> str | None:
    if choice in (None, "none", "auto", "required"):
        return None
    is_function = isinstance(choice, dict) and choice.get("type", "function") == "function"
    if not is_function or not isinstance(name := function_of(choice).get("name"), str) or not name:
        raise InputError(f"tool_choice is {brief(choice)}, but must be {_CHOICES}.")
    return name


def _read_each(given: list[dict[str, Any]], is_required: bool) -> dict[str, Tool]:
    if len(given) > MAX_TOOLS:
        raise InputError(f"There are {len(given)} tools, and the limit is {MAX_TOOLS}. Give fewer.")
    tools: dict[str, Tool] = {}
    for place, item in enumerate(given):
        if item.get("type", "function") != "function":
            raise InputError(f"tools[{place}] has the type {brief(item['type'])}, but samewise calls only functions.")
        function = function_of(item)
        name, parameters = function.get("name"), function.get("parameters") or {"properties": {}}
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InputError(
                f"The name of tools[{place}] is {brief(name)}, but must be up to 256 letters, digits and any of _-.:/"
            )
        if name in tools:
            raise InputError(f"Two tools are named {brief(name)}. Rename one.")
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise InputError(f"The parameters of {name} are {brief(parameters)}, but must be the schema of an object.")
        is_strict = function.get("strict") is not None and FLAG.parse(f"strict of {name}", function["strict"])
        tools[name] = Tool(name, parameters, is_required or is_strict)
    return tools
