"""OpenAI's Responses API, without stored state. A whole reply is built by the same steps as a stream."""

import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from samewise.errors import ContextLengthError, InputError, brief
from samewise.outputs import CompletionOutput, RequestOutput, ToolCall, to_jsonable
from samewise.protocols.dialect import Dialect, Json, ParsedRequest, RequestBody, encode, merge_setting
from samewise.protocols.openai import OpenAI, read_chat_style
from samewise.protocols.responses_input import as_chat_tools, as_messages
from samewise.protocols.structures import merge_structure

_STATELESS = "samewise stores nothing. Send the whole conversation as input."
_LOGPROBS = "Use /v1/chat/completions for logprobs."
_LACKING = {
    **dict.fromkeys(("previous_response_id", "conversation", "prompt"), _STATELESS),
    "background": "samewise stores nothing. Wait for the reply, or stream it.",
    **dict.fromkeys(("top_logprobs", "logprobs", "prompt_logprobs"), _LOGPROBS),
}
_ECHOED = ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p", "user")


class _TextKind(NamedTuple):
    id_prefix: str
    item: Json
    part: Json
    event_fields: Json


_REASONING = _TextKind("rs", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, {})
_MESSAGE = _TextKind(
    "msg", {"type": "message", "role": "assistant"}, {"type": "output_text", "annotations": []}, {"logprobs": []}
)


class Responses(Dialect):
    def read(self, body: RequestBody) -> ParsedRequest:
        for name, advice in _LACKING.items():
            if body.take(name, object):
                raise InputError(f"{name} is not supported. {advice}")
        if "message.output_text.logprobs" in (body.take("include", list) or ()):
            raise InputError(f"include asks for logprobs, which are not supported. {_LOGPROBS}")
        if (truncation := body.take("truncation", str)) not in (None, "disabled"):
            raise InputError(f"truncation={brief(truncation)} is not supported. Use truncate_prompt_tokens.")
        if body.flag("store"):
            self.notices.append("store has no effect: samewise stores nothing.")
        name, echoed = self.model.check_name(body.take("model", str)), {name: body.peek(name) for name in _ECHOED}
        self.choose_adapter(name if name in self.model.adapters else None)
        messages, streams = as_messages(body.take("instructions", str), body.need("input")), body.flag("stream")
        style = read_chat_style(body)
        head = {
            "id": f"resp_{self.request_id}", "object": "response", "created_at": int(time.time()), "model": name,
            "tools": style["tools"] or [], "tool_choice": style["tool_choice"], "store": False, **echoed,
            "parallel_tool_calls": style["parallel_tool_calls"] is not False, "error": None, "incomplete_details": None,
        }  # fmt: skip
        self._head: Json = to_jsonable(head)  # Python reads a NaN in a request, which a reply may not have.
        style["tools"] = style["tools"] and as_chat_tools(style["tools"])
        self._items: list[Json] = []
        self._open: _TextKind | None = None
        self._pieces: list[str] = []
        self._calls: list[ToolCall] = []
        self._numbers = count()
        return ParsedRequest([messages], self._read_settings(body, style), streams, style)

    def _read_settings(self, body: RequestBody, style: Json) -> Json:
        text, reasoning = (RequestBody(body.take(name, dict) or {}) for name in ("text", "reasoning"))
        if effort := reasoning.take("effort", str):
            style["chat_template_kwargs"] = {"reasoning_effort": effort, **(style["chat_template_kwargs"] or {})}
        wanted, length = text.take("format", dict), body.take("max_output_tokens", object)
        text.ignore_rest(self.notices, within="text")
        reasoning.ignore_rest(self.notices, within="reasoning")
        body.drop("metadata", "user")
        settings = body.settings(self.notices)
        merge_setting(settings, "max_tokens", length, "max_output_tokens")
        merge_structure(settings, "text.format", wanted, self.notices)
        if settings.setdefault("n", 1) > 1:
            raise InputError("A response holds one answer. Leave out n, or use /v1/chat/completions.")
        return settings

    def reply(self, results: Sequence[RequestOutput]) -> Json:
        *_, last = self.chunks(0, results[0], results[0])
        return last["response"]  # type: ignore[no-any-return]

    def opening(self) -> bytes:
        response = {**self._head, "status": "in_progress", "output": []}
        return b"".join(self.frame(_event(name, response=response)) for name in ("created", "in_progress"))

    def chunks(self, index: int, delta: RequestOutput, so_far: RequestOutput) -> Iterator[Json]:
        for output in delta.outputs:
            yield from self._write(_REASONING, output.reasoning)
            yield from self._write(_MESSAGE, output.content)
            self._calls += output.tool_calls
        if delta.finished:
            yield from self._finish(delta, so_far.outputs[0])

    def frame(self, chunk: Json) -> bytes:
        numbered = {**chunk, "sequence_number": next(self._numbers)}
        return b"event: %s\ndata: %s\n\n" % (chunk["type"].encode(), encode(numbered))

    @classmethod
    def error(cls, status: int, message: str) -> tuple[int, Json]:
        return OpenAI.error(status, message)

    @classmethod
    def overflow_error(cls, overflow: ContextLengthError) -> tuple[int, Json]:
        return OpenAI.overflow_error(overflow)

    def late_error(self, status: int, message: str) -> Json:
        error = {"code": "server_error", "message": message}
        return _event("failed", response={**self._head, "status": "failed", "output": self._items, "error": error})

    def _write(self, kind: _TextKind, text: str | None) -> Iterator[Json]:
        if text:
            yield from self._begin(kind)
            self._pieces.append(text)
            yield _event(f"{kind.part['type']}.delta", **self._place(content_index=0), delta=text, **kind.event_fields)

    def _begin(self, kind: _TextKind) -> Iterator[Json]:
        if self._open is not kind:
            yield from self._end("completed")
            self._open, self._pieces = kind, []
            yield self._add(
                {"id": f"{kind.id_prefix}_{self.request_id}_{len(self._items)}", **kind.item, "content": []}
            )
            yield _event("content_part.added", **self._place(content_index=0), part={**kind.part, "text": ""})

    def _end(self, status: str) -> Iterator[Json]:
        if kind := self._open:
            part, place, self._open = {**kind.part, "text": "".join(self._pieces)}, self._place(content_index=0), None
            yield _event(f"{part['type']}.done", **place, text=part["text"], **kind.event_fields)
            yield _event("content_part.done", **place, part=part)
            yield self._complete(content=[part], status=status)

    def _finish(self, result: RequestOutput, output: CompletionOutput) -> Iterator[Json]:
        """The calls come last, so that the order of the items does not depend on how the text was cut."""
        is_cut = output.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        if not (self._items or self._calls):
            yield from self._begin(_MESSAGE)
        yield from self._end(status)
        for call in self._calls:
            name, arguments = call.function.name, call.function.arguments
            yield self._add(
                {"id": f"fc_{call.id}", "type": "function_call", "call_id": call.id, "name": name, "arguments": ""}
            )
            yield _event("function_call_arguments.delta", **self._place(), delta=arguments)
            yield _event("function_call_arguments.done", **self._place(), name=name, arguments=arguments)
            yield self._complete(arguments=arguments, status="completed")
        response = {**self._head, "status": status, "output": self._items, "usage": self._usage(result, output)}
        response["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
        yield _event(status, response=response | self.seed_of(result) | self.provenance([result]))

    def _usage(self, result: RequestOutput, output: CompletionOutput) -> Json:
        read, written = len(result.prompt_token_ids), len(output.token_ids)
        thoughts = "".join(item["content"][0]["text"] for item in self._items if item["type"] == "reasoning")
        return {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": result.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": min(len(self.tokenizer.encode(thoughts, False)), written)},
            "total_tokens": read + written,
        }

    def _add(self, item: Json) -> Json:
        self._items.append({**item, "status": "in_progress"})
        return _event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _complete(self, **fields: object) -> Json:
        self._items[-1] = self._items[-1] | fields
        return _event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _place(self, **more: int) -> Json:
        return {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1, **more}


def _event(kind: str, /, **fields: object) -> Json:
    return {"type": f"response.{kind}", **fields}
