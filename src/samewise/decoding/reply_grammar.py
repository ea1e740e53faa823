"""The grammar of a whole reply in a chat: free reasoning, and then tool calls, a structure or free text."""

import re

from samewise.decoding.json_schema import Schema, subschemas
from samewise.decoding.lark import ANY_TEXT, SPACE, LarkWriter, pattern
from samewise.decoding.tagged_arguments import TaggedArguments
from samewise.errors import InputError, first_line
from samewise.settings.kinds import STRUCTURE
from samewise.tokenization.replies.formats import ToolFormat
from samewise.tokenization.replies.plan import ReplyPlan
from samewise.tokenization.replies.tools import Tool, ToolUse


def write_reply(writer: LarkWriter, plan: ReplyPlan, structure: str | None) -> str:
    """`structure` stands for the content that structured_outputs asks for."""
    use, style, reasoning = plan.tool_use, plan.tool_format, plan.reasoning
    if use and style:
        rest = _after_opener(writer, style, use)
        # The lexer takes the longest lexeme, so an opener that is JSON must be cut as a structure's JSON is.
        opener = " ".join(map(writer.marks, re.split(r"(^\{|:$)", style.opener)))
        calls = f"{opener} {rest}"
        if use.is_parallel and style.separator is not None and not style.is_list:
            calls += f" ({writer.marks(style.separator + style.opener)} {rest})*"
        if use.is_required or structure:
            answer = writer.rule(calls, *([] if use.is_required or not structure else [structure]))
        else:
            answer = _text_and_calls(writer, plan, style, rest)
    else:
        answer = structure or ""
    if not reasoning:
        return answer
    gap = writer.plain("\n" * reasoning.line_breaks) if structure else SPACE
    thoughts = f"{writer.text_until(reasoning.close)} {gap}"
    return (
        f"{thoughts} {answer}" if plan.starts_in_reasoning else f"({writer.marks(reasoning.open)} {thoughts})? {answer}"
    )


def _text_and_calls(writer: LarkWriter, plan: ReplyPlan, style: ToolFormat, rest: str) -> str:
    """Any text, in which an opener must go on as a call."""
    # Otherwise the lexer would take the start of the reasoning for text.
    opens_reasoning = plan.reasoning and pattern(rf"\s*{re.escape(plan.reasoning.open)}(?s:.*)")
    within = f"{ANY_TEXT} & ~{opens_reasoning}" if opens_reasoning else ANY_TEXT
    call = f"{writer.text_until(style.opener, style.opener_pattern, within)} {rest}"
    may_repeat = plan.tool_use and plan.tool_use.is_parallel and style.separator is not None
    text = writer.text_without(style.opener_pattern or re.escape(style.opener), within)
    return writer.rule(f"({call}){'*' if may_repeat else '?'} {text}")


def _after_opener(writer: LarkWriter, style: ToolFormat, use: ToolUse) -> str:
    call = writer.rule(*(write_call(writer, style, tool) for tool in use.tools))
    if style.is_list:
        more = f"({writer.plain(style.separator or '')} {call})*" if use.is_parallel else ""
        call = f'"[" {call} {more} "]"'
    return writer.rule(f"{SPACE} {call}")


def write_call(writer: LarkWriter, style: ToolFormat, tool: Tool) -> str:
    schema = _closed(tool) if tool.is_held else {"type": "object"}
    try:
        arguments = TaggedArguments(writer, style.syntax, schema).write() if style.syntax else writer.json(schema)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise invalid_tool(tool, first_line(error)) from error
    return f"{writer.marks(style.head.replace('NAME', tool.name))} {arguments} {writer.marks(style.tail)}"


def _closed(tool: Tool) -> Schema:
    """A function takes no arguments but those that it names, and `nullable` is how transformers writes Optional."""
    schema: Schema = STRUCTURE.parse(f"The schema of {tool.name}", {"json": tool.parameters})["json"]
    for part in subschemas(schema):
        if part.pop("nullable", False) and isinstance(part.get("type"), str):
            part["type"] = [part["type"], "null"]
    is_closed = "properties" in schema and not schema.keys() & {"patternProperties", "allOf", "anyOf", "oneOf"}
    return {"type": "object", **({"additionalProperties": False} if is_closed else {}), **schema}


def invalid_tool(tool: Tool, fault: str) -> InputError:
    return InputError(f"The parameters of the tool {tool.name} are not a valid JSON schema ({fault}). Mend them.")
