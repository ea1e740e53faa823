"""Gives a chat's outputs their content, reasoning and tool calls. It runs on the caller's thread."""

import hashlib
from collections.abc import Iterator
from functools import lru_cache

from samewise.decoding.request import Request
from samewise.errors import Notice, brief
from samewise.outputs import CompletionOutput, FunctionCall, RequestOutput, ToolCall
from samewise.tokenization import Tokenizer
from samewise.tokenization.replies.calls import ParsedCall
from samewise.tokenization.replies.formats import ToolFormat
from samewise.tokenization.replies.parser import ReplyParser
from samewise.tokenization.replies.plan import ReplyPlan
from samewise.tokenization.replies.template import Region


class ReplyReader:
    """For one output of a request, whole or in deltas."""

    def __init__(self, request: Request, plan: ReplyPlan) -> None:
        self._request, self._plan, self._calls = request, plan, list[ParsedCall]()
        schemas, has_structure = plan.tool_use.schemas if plan.tool_use else {}, bool(request.params.structured_outputs)
        self._parser = ReplyParser(plan.regions, schemas, plan.opening, has_structure=has_structure)
        self._content, self._reasoning = list[str](), list[str]()
        # The output's own text lacks the special tokens, of which some formats make their marks.
        self._stop_checker = request.new_stop_checker(shown=_marks_of(request, plan))

    def read(self, output: CompletionOutput) -> None:
        params, use, ending = self._request.params, self._plan.tool_use, output.finish_reason
        self._stop_checker.push_output(output.token_ids, self._request.hidden_tokens, last=ending is not None)
        delta = self._parser.feed(self._stop_checker.take(last=ending is not None), ending)
        output.content, output.reasoning = delta.content, delta.reasoning or None
        self._content.append(delta.content)
        self._reasoning.append(delta.reasoning)
        for call in delta.calls:
            if not self._calls or (use and use.is_parallel):
                function = FunctionCall(call.name, call.arguments)
                output.tool_calls.append(ToolCall(self._new_id(output.index, call), function))
            self._calls.append(call)
        if params.structured_outputs:
            output.text = delta.content
        if ending == "stop" and self._calls and use and use.is_asked_for:
            output.finish_reason = "tool_calls"

    def notices(self) -> Iterator[Notice]:
        if self._parser.has_dropped_words:
            yield Notice("not_parsed", "The response_template has no place for a part of the reply, which is left out.")
        if not (use := self._plan.tool_use):
            return
        style, is_free = self._plan.tool_format, not self._request.params.structured_outputs
        if style and self._parser.is_in_reasoning and style.is_opened_in("".join(self._reasoning)):
            yield Notice("not_parsed", "The reply never closes its reasoning, so the tool call there stays in it.")
        if self._parser.has_unread_call or (style and is_free and style.is_opened_in("".join(self._content))):
            yield Notice(
                "not_parsed", "The reply has a tool call that is malformed or cut off, so it stays in the content."
            )
        if unknown := [call.name for call in self._calls if call.name not in use.schemas]:
            yield Notice(
                "not_applied", f"The model calls {brief(unknown[0])}, which is none of the tools. Make them strict."
            )
        if len(self._calls) > 1 and not use.is_parallel:
            text = (
                f"The model made {len(self._calls)} calls, and only the first is given, as parallel_tool_calls is off."
            )
            yield Notice("ignored", text)

    def _new_id(self, index: int, call: ParsedCall) -> str:
        """A replay gets the same one, and each call of a conversation its own."""
        request, style = self._request, self._plan.tool_format or ToolFormat
        seed = request.params.seed if request.params.do_sample else None
        origin = request.source_ids, request.prompt_ids, seed, index, len(self._calls), tuple(call)
        return style.id_prefix + hashlib.sha256(ascii(origin).encode()).hexdigest()[: style.id_length]


def read_replies(request: Request, result: RequestOutput, readers: dict[int, ReplyReader]) -> None:
    """In place. `readers` starts empty, and carries each output's state from one delta to the next."""
    plan = request.reply_plan
    for output in result.outputs:
        if not (plan and plan.regions and request.params.detokenize):
            output.content = output.text
            continue
        if output.index not in readers:
            readers[output.index] = ReplyReader(request, plan)
        readers[output.index].read(output)
    if result.finished:
        result.notices += dict.fromkeys(notice for reader in readers.values() for notice in reader.notices())


def _marks_of(request: Request, plan: ReplyPlan) -> set[int]:
    """A reply's end is known without its EOS."""
    tokenizer = request.tokenizer
    return {
        token for region in plan.regions for token in _special_tokens_in(region, tokenizer)
    } - request.all_stop_token_ids


@lru_cache(maxsize=8)
def _special_tokens_in(region: Region, tokenizer: Tokenizer) -> frozenset[int]:
    return frozenset(token for token in tokenizer.special_ids if region.mentions(tokenizer.piece(token) or "\0"))
