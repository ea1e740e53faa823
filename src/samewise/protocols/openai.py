"""OpenAI's completions and chat completions, with vLLM's extras."""

import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from samewise.errors import ContextLengthError, InputError, brief
from samewise.outputs import CompletionOutput, Logprob, RequestOutput, finite, ranked, to_jsonable
from samewise.protocols.dialect import Dialect, Json, ParsedRequest, RequestBody, ServedModel, merge_setting
from samewise.protocols.offsets import lags_behind, offsets_in, spell_prompt, spell_tokens
from samewise.protocols.structures import merge_structure
from samewise.settings.lengths import requested_in_words

_ERROR_TYPES = {
    400: "BadRequestError",
    404: "NotFoundError",
    422: "GenerationError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


class OpenAI(Dialect):
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: ServedModel, body: RequestBody, request_id: str) -> None:
        name = model.check_name(body.take("model", str))
        self.adapter = name if name in model.adapters else None
        self._head = {
            "id": f"{self.id_prefix}-{body.take('request_id', str) or request_id}",
            "created": int(time.time()),
            "model": name,
        }
        self.streams = body.flag("stream")
        options = body.take("stream_options", dict)
        if options and not self.streams:
            raise InputError("stream_options needs stream. Set stream to true, or leave them out.")
        stream_options = RequestBody(options or {})
        self._ends_with_usage = stream_options.flag("include_usage")
        self._always_has_usage = self._ends_with_usage and stream_options.flag("continuous_usage_stats")
        self._gives_ids, self._spells_ids = body.flag("return_token_ids"), body.flag("return_tokens_as_token_ids")
        self._begun: set[int] = set()
        super().__init__(model, body, request_id)
        stream_options.ignore_rest(self.notices, within="stream_options")

    @abstractmethod
    def content(self, result: RequestOutput, output: CompletionOutput, index: int, *, is_first: bool) -> Json:
        """A choice's text and logprobs."""

    def read_settings(self, body: RequestBody) -> Json:
        wanted, settings = body.take("response_format", dict), body.settings(self.notices)
        self._gives_prompt_logprobs = "prompt_logprobs" in settings
        merge_structure(settings, "response_format", wanted, self.notices)
        return settings

    def reply(self, results: Sequence[RequestOutput]) -> Json:
        choices = [
            self._choice(index, result, output) for index, result in enumerate(results) for output in result.outputs
        ]
        if self.explains and len(results) > 1:
            owners = [result for result in results for _ in result.outputs]
            for choice, owner in zip(choices, owners, strict=True):
                choice["settings"] = to_jsonable(owner.settings)
        return {
            **self._head,
            "object": self.reply_object,
            "choices": choices,
            "usage": _usage(results),
            **self.extras(results[0]),
            **self.provenance(results),
        }

    def chunks(self, index: int, delta: RequestOutput, so_far: RequestOutput) -> Iterator[Json]:
        for output in delta.outputs:
            extras = {} if self._begun else self.extras(delta)
            chunk = {
                **self._head,
                "object": self.chunk_object,
                "choices": [self._choice(index, delta, output)],
                **extras,
            }
            if self._always_has_usage:
                chunk["usage"] = _usage([so_far])
            yield chunk | self.provenance([delta]) if delta.finished and output is delta.outputs[-1] else chunk

    def closing(self, results: Sequence[RequestOutput]) -> bytes:
        end = b"data: [DONE]\n\n" if self.uses_events else b""
        if not (self._ends_with_usage and results):
            return end
        chunk = {**self._head, "object": self.chunk_object, "choices": [], "usage": _usage(results)}
        return self.frame(chunk | self.provenance(results)) + end

    @classmethod
    def error(cls, status: int, message: str) -> tuple[int, Json]:
        kind = _ERROR_TYPES.get(status, "BadRequestError")
        return status, {"error": {"message": message, "type": kind, "param": None, "code": status}}

    @classmethod
    def overflow_error(cls, overflow: ContextLengthError) -> tuple[int, Json]:
        # litellm looks for either phrase, by provider. LangChain looks for the code, but only in the message.
        code = "context_length_exceeded"
        known = f"Context length limit exceeded ({code}). This model's maximum context length is {overflow.limit}"
        requested = requested_in_words(overflow)
        status, content = cls.error(400, f"{known} tokens, and you requested {requested} tokens. {overflow}")
        content["error"]["code"] = code
        return status, content

    def extras(self, result: RequestOutput) -> Json:
        """vLLM's fields on the prompt."""
        return {
            **({"prompt_token_ids": result.prompt_token_ids} if self._gives_ids else {}),
            **({"prompt_logprobs": to_jsonable(result.prompt_logprobs)} if self._gives_prompt_logprobs else {}),
        }

    def spell(self, token: int) -> str:
        return f"token_id:{token}" if self._spells_ids else self.tokenizer.token_text(token)

    def _choice(self, prompt_index: int, result: RequestOutput, output: CompletionOutput) -> Json:
        index = prompt_index * self.settings_of(result).n + output.index
        is_first = index not in self._begun
        choice = {"index": index, **self.content(result, output, index, is_first=is_first)}
        self._begun.add(index)
        choice |= {"finish_reason": output.finish_reason, "stop_reason": output.stop_reason}
        if is_first:
            choice |= self.seed_of(result)
        if self._gives_ids:
            choice["token_ids"] = output.token_ids
        if output.score is not None:
            choice["score"] = finite(output.score)
        return choice


def _usage(results: Sequence[RequestOutput]) -> Json:
    read = sum(len(result.prompt_token_ids) for result in results)
    written = sum(len(output.token_ids) for result in results for output in result.outputs)
    cached = {"cached_tokens": sum(result.num_cached_tokens for result in results)}
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": cached,
    }


class Completions(OpenAI):
    id_prefix, reply_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def read(self, body: RequestBody) -> ParsedRequest:
        prompt, self._echoes = body.need("prompt"), body.flag("echo")
        prompts = prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
        if body.take("add_special_tokens", bool) is False:
            prompts = [
                {"prompt": each, "add_special_tokens": False} if isinstance(each, str) else each for each in prompts
            ]
        settings = self.read_settings(body)
        if self._echoes and "logprobs" in settings:
            if self.model.is_encoder_decoder:
                raise InputError(
                    "echo with logprobs needs a decoder-only model: an encoder gives its source no logprobs."
                )
            settings.setdefault("prompt_logprobs", settings["logprobs"])
        self._characters_sent: Counter[int] = Counter()
        self._held: dict[tuple[int, int], CompletionOutput] = {}
        return ParsedRequest(prompts, settings, self.streams)

    def chunks(self, index: int, delta: RequestOutput, so_far: RequestOutput) -> Iterator[Json]:
        """With logprobs, tokens wait for their text, since until then their offsets may change."""
        ready = []
        for new in delta.outputs:
            held = self._held.pop((index, new.index), None)
            output = _appended(held, new) if held else new
            may_wait = output.logprobs and not output.finish_reason
            # Without new text nothing has caught up, and a long run of bytes need not be spelt again.
            if may_wait and ((held and not new.text) or lags_behind(output.text, self._spellings(delta, output))):
                self._held[index, output.index] = output
            else:
                ready.append(output)
        return super().chunks(index, replace(delta, outputs=ready), so_far)

    def content(self, result: RequestOutput, output: CompletionOutput, index: int, *, is_first: bool) -> Json:
        echoes = self._echoes and is_first
        echo, logprobs = self._echo(result) if echoes else "", None
        if output.logprobs is not None:
            tokens, entries = output.token_ids, list[dict[int, Logprob] | None](output.logprobs)
            offsets = self._offsets(index, output.text, self._spellings(result, output), after=echo)
            if echoes:
                prompt = result.prompt_token_ids
                tokens, entries = prompt + tokens, [*(result.prompt_logprobs or ()), *entries]
                offsets = offsets_in(echo, spell_prompt(self.tokenizer, prompt, echo)) + offsets
            logprobs = self._logprobs(tokens, entries) | {"text_offset": offsets}
        return {"text": echo + output.text, "logprobs": logprobs, **(super().extras(result) if is_first else {})}

    def extras(self, result: RequestOutput) -> Json:
        return {}

    def _echo(self, result: RequestOutput) -> str:
        if result.prompt is None or self.settings_of(result).truncate_prompt_tokens is not None:
            return self.tokenizer.decode(result.prompt_token_ids)
        return result.prompt

    def _spellings(self, result: RequestOutput, output: CompletionOutput) -> list[str]:
        settings = self.settings_of(result)
        hidden = self.tokenizer.special_ids if settings.skip_special_tokens else frozenset()
        return spell_tokens(self.tokenizer, output.token_ids, hidden if settings.detokenize else set(output.token_ids))

    def _offsets(self, index: int, text: str, spellings: list[str], *, after: str) -> list[int]:
        """In the choice's whole text, of which earlier chunks have brought a part."""
        start = self._characters_sent[index] + len(after)
        self._characters_sent[index] = start + len(text)
        return [start + offset for offset in offsets_in(text, spellings)]

    def _logprobs(self, tokens: list[int], entries: Sequence[dict[int, Logprob] | None]) -> Json:
        tops = [self._by_text(each) if each else None for each in entries]
        own = [each and finite(each[token].logprob) for token, each in zip(tokens, entries, strict=True)]
        return {"tokens": list(map(self.spell, tokens)), "token_logprobs": own, "top_logprobs": tops}

    def _by_text(self, entries: dict[int, Logprob]) -> dict[str, float]:
        top: dict[str, float] = {}
        # Where tokens share a text, the likeliest has it.
        for token in ranked(entries):
            top.setdefault(self.spell(token), finite(entries[token].logprob))
        return top


def _appended(held: CompletionOutput, new: CompletionOutput) -> CompletionOutput:
    logprobs = [*(held.logprobs or ()), *(new.logprobs or ())]
    return replace(new, text=held.text + new.text, token_ids=held.token_ids + new.token_ids, logprobs=logprobs)


def read_chat_style(body: RequestBody) -> Json:
    if body.flag("add_special_tokens"):
        raise InputError("add_special_tokens is not supported in a chat, where the template writes them. Leave it out.")
    tools, variables = body.take("tools", list) or None, body.take("chat_template_kwargs", dict)
    if effort := body.take("reasoning_effort", str):
        variables = {"reasoning_effort": effort, **(variables or {})}
    return {
        "tools": tools,
        "tool_choice": body.take("tool_choice", object) or "auto",
        "parallel_tool_calls": body.take("parallel_tool_calls", bool),
        "add_generation_prompt": body.take("add_generation_prompt", bool),
        "continue_final_message": body.flag("continue_final_message"),
        "chat_template_kwargs": variables,
        "documents": body.take("documents", list),
        "plain_without_template": True,
    }


class Chat(OpenAI):
    id_prefix, reply_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def read(self, body: RequestBody) -> ParsedRequest:
        messages, style = body.need("messages"), read_chat_style(body)
        for name, harmless in (
            ("function_call", ("none", "auto")),
            ("modalities", (["text"],)),
            ("echo", (False,)),
        ):
            if (value := body.take(name, object)) is not None and value not in harmless:
                raise InputError(f"{name}={brief(value)} is not supported in a chat. Leave it out.")
        self._has_tools, self._hides_reasoning = bool(style["tools"]), body.take("include_reasoning", bool) is False
        self._calls_sent: Counter[int] = Counter()
        self._with_content: set[int] = set()
        wants_logprobs, self._top = body.flag("logprobs"), body.take("top_logprobs", int) or 0
        if self._top and not wants_logprobs:
            raise InputError("top_logprobs needs logprobs. Set logprobs to true.")
        settings = self.read_settings(body)
        merge_setting(settings, "logprobs", self._top if wants_logprobs else None, "top_logprobs")
        return ParsedRequest([messages if isinstance(messages, list) else [messages]], settings, self.streams, style)

    def content(self, result: RequestOutput, output: CompletionOutput, index: int, *, is_first: bool) -> Json:
        logprobs = None
        if output.logprobs is not None:
            logprobs = {"content": list(map(self._position, output.token_ids, output.logprobs))}
        message = (replace(output, reasoning=None) if self._hides_reasoning else output).message
        if not self.streams:
            return {"message": message, "logprobs": logprobs}
        for call in message.get("tool_calls", ()):
            call["index"] = self._calls_sent[index]
            self._calls_sent[index] += 1
        # A client joins the deltas, and a reply with only calls must come to a content of null.
        self._with_content |= {index} if output.content else set()
        ends_empty = output.finish_reason and not (self._calls_sent[index] or index in self._with_content)
        absent = ("role",) * (not is_first) + ("content",) * (self._has_tools and not (output.content or ends_empty))
        return {"delta": {key: value for key, value in message.items() if key not in absent}, "logprobs": logprobs}

    def _position(self, token: int, entries: dict[int, Logprob]) -> Json:
        def described(token: int) -> dict[str, Any]:
            return {
                "token": self.spell(token),
                "logprob": finite(entries[token].logprob),
                "bytes": list(self.tokenizer.token_bytes(token)),
            }

        likeliest = ranked(entries)[: self._top]
        return {**described(token), "top_logprobs": list(map(described, likeliest))}
