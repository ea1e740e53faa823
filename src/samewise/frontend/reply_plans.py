"""Decides how a chat's reply is read: by the options, the checkpoint's response template, or its chat template."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from samewise.errors import InputError, Notice, brief, some
from samewise.frontend.chat import ChatStyle, template_for
from samewise.frontend.model_spec import ModelSpec
from samewise.frontend.prompts import TokenizedPrompt
from samewise.settings.kinds import MAX_JSON_CHARACTERS
from samewise.settings.resolve import ResolvedParams
from samewise.tokenization.conversation import REASONING_FIELDS, as_text, read_messages
from samewise.tokenization.replies.formats import REASONING_FORMATS, TOOL_FORMATS, ReasoningFormat, ToolFormat
from samewise.tokenization.replies.parser import ReplyParser
from samewise.tokenization.replies.plan import ReplyPlan
from samewise.tokenization.replies.recognition import reasoning_format_of, tool_format_of
from samewise.tokenization.replies.template import Part, Region, ResponseTemplate
from samewise.tokenization.replies.tools import ToolUse, read_tool_use

_log = logging.getLogger("samewise")

Format = TypeVar("Format", ReasoningFormat, ToolFormat)


class ReplyPlanner:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec, options = spec, spec.options
        self._named_tools = self._named("tool_call_parser", options.tool_call_parser, TOOL_FORMATS, "tool_calls")
        self._splits_reasoning = options.reasoning_parser != "none"
        reasoning_parser = options.reasoning_parser if self._splits_reasoning else None
        self._named_reasoning = self._named("reasoning_parser", reasoning_parser, REASONING_FORMATS, "reasoning")

    def plan(self, conversation: Any, style: ChatStyle, prompt: TokenizedPrompt, params: ResolvedParams) -> ReplyPlan:
        """It adds its notices to the prompt's."""
        template, text = template_for(self._spec, style) or "", prompt.text or ""
        use, tool_format = self._tools(style, template, prompt, params)
        is_held = bool(params.structured_outputs or (use and use.needs_grammar))
        splits = self._splits_reasoning and not _has_many_labels(params)
        plan = ReplyPlan(tool_use=use, tool_format=tool_format)
        known_calls, own_calls = [tool_format.region] if tool_format else [], self._own_regions("tool_calls")

        # What a grammar writes is read by the grammar's formats, and all else by the checkpoint's own template.
        if self._own and not (is_held or self._named_reasoning):
            regions = [*self._own_regions("content"), *(self._own_regions("reasoning") if splits else ())]
            if use:
                regions += own_calls if own_calls and not self._named_tools else known_calls
            return replace(plan, regions=tuple(regions), opening=self._own.opening(text))

        regions = (known_calls or own_calls) if use else []
        known = (next(iter(self._named_reasoning), None) or reasoning_format_of(template)) if splits else None
        if splits and not known and self._own_regions("reasoning"):
            notice = "The model cannot reason in this reply, since samewise has no grammar for its way of doing so."
            prompt.notices.append(Notice("not_applied", notice))
        opening = _opened_reasoning(known, text, conversation, style) if known else ""
        if known and (opening or not (style.continue_final_message or text.rstrip().endswith(known.close))):
            regions = [known.region_before_structure if params.structured_outputs else known.region, *regions]
            plan = replace(plan, reasoning=known, starts_in_reasoning=bool(opening))
        elif use and tool_format and style.continue_final_message:
            opening = _opened_call(tool_format, use, conversation, is_held=is_held)
        return replace(plan, regions=tuple(regions), opening=opening)

    def _tools(
        self, style: ChatStyle, template: str, prompt: TokenizedPrompt, params: ResolvedParams
    ) -> tuple[ToolUse | None, ToolFormat | None]:
        """The calls that the reply may have, and their format if samewise has a grammar for it."""
        use = read_tool_use(style.arguments()["tools"], style.tool_choice, style.parallel_tool_calls)
        # A program that gives no tool_choice expects its structure in every reply.
        if not use or (params.structured_outputs and not use.is_asked_for):
            return None, None
        named = self._named_tools
        tool_format = tool_format_of(template, prompt.text or "", named or TOOL_FORMATS) or next(iter(named), None)
        if not tool_format and (use.needs_grammar or not self._own_regions("tool_calls")):
            prompt.notices.append(self._unknown_format(use))
            return None, None
        if use.is_required and params.structured_outputs:
            prompt.notices.append(Notice("no_effect", "structured_outputs has no effect, since a call is required."))
        if use.is_asked_for and not params.detokenize:
            raise InputError("Tool calls are read from the text, so they need detokenize. Leave it on.")
        return use, tool_format

    @cached_property
    def _own(self) -> ResponseTemplate | None:
        """Not before it is needed, since `explain` can do without the tokenizer's files."""
        return _own_template(self._spec)

    def _own_regions(self, part: Part) -> list[Region]:
        return [region for region in self._own.regions if region.part == part] if self._own else []

    def _named(self, option: str, name: str | None, formats: Sequence[Format], part: Part) -> list[Format]:
        """The formats that vLLM's parser of this name reads. Any name will do where the checkpoint says how to read."""
        found = [each for each in formats if name in each.vllm_names]
        if name not in (None, "auto") and not found and not self._own_regions(part):
            raise InputError(
                f"{option} is {brief(name)}, a format that samewise does not know, and {self._spec.name} has no "
                f"response_template for it. Leave it out, or give one of these: {_names(formats)}."
            )
        return found

    def _unknown_format(self, use: ToolUse) -> Notice:
        name = self._spec.name
        if self._own_regions("tool_calls"):
            problem = f"samewise reads the tool calls of {name}, but has no grammar to hold them to a schema."
            advice = "Use tool_choice auto, and leave out strict."
        else:
            problem = f"The chat template of {name} shows no format of tool calls that samewise knows."
            advice = (
                "Give a chat_template for tools, or a response_template in tokenizer_config.json, "
                f"or name the format as tool_call_parser: {_names(TOOL_FORMATS, most=1)}."
            )
        if use.is_asked_for:
            raise InputError(f"{problem} {advice}")
        return Notice("not_parsed", f"{problem} Any call stays in the content. {advice}")


def _own_template(spec: ModelSpec) -> ResponseTemplate | None:
    try:
        return ResponseTemplate.of(given) if (given := spec.tokenizer.settings.response_template) else None
    except ValueError as error:
        _log.warning(
            "samewise cannot use the response_template of %s (%s), and goes by its chat template.", spec.name, error
        )
        return None


def _names(formats: Iterable[ReasoningFormat | ToolFormat], most: int | None = None) -> str:
    return some(dict.fromkeys(name for each in formats for name in each.vllm_names[:most]), 20)


def _has_many_labels(params: ResolvedParams) -> bool:
    """Too many for a grammar. Their trie then starts at the first token."""
    labels = (params.structured_outputs or {}).get("choice", ())
    return len(labels) > MAX_JSON_CHARACTERS or sum(map(len, labels)) > MAX_JSON_CHARACTERS


def _opened_reasoning(known: ReasoningFormat, prompt: str, conversation: Any, style: ChatStyle) -> str:
    """The end of the prompt from the mark that opens the reasoning, if that is the reply's and not in a user's text."""
    _, mark, rest = prompt.rpartition(known.open)
    final = read_messages(conversation[-1:])[0] if style.continue_final_message else {}
    written = [as_text(final.get(name, "")) for name in ("content", *REASONING_FIELDS)]
    is_open = known.close not in rest and any(rest.strip() in each for each in written)
    return mark + rest if mark and is_open else ""


def _opened_call(style: ToolFormat, use: ToolUse, conversation: Any, *, is_held: bool) -> str:
    """The end of a message that is to be continued, from the opener of a call that it has not finished."""
    _, opener, rest = as_text(read_messages(conversation[-1:])[0].get("content", "")).rpartition(style.opener)
    if not opener or ReplyParser([style.region], use.schemas).feed(opener + rest, "length").calls:
        return ""
    if is_held:
        raise InputError(
            "The final message ends within a tool call, and a required or strict call cannot go on from there. "
            "Use tool_choice auto without strict, or end the message before the call."
        )
    return opener + rest
