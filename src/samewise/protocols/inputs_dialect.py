"""What LMI's and TGI's schemas share: {inputs, parameters} in, {generated_text, details} out."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from samewise.errors import ContextLengthError
from samewise.outputs import CompletionOutput, Logprob, RequestOutput, finite, mean_logprob, ranked
from samewise.protocols.dialect import Dialect, Json, ParsedRequest, RequestBody, merge_setting
from samewise.protocols.structures import merge_structure
from samewise.settings.lengths import requested_in_words
from samewise.settings.transformers_keywords import asks_truncation, truncation_length


class InputsDialect(Dialect):
    logprob_keys: ClassVar[tuple[str, ...]]
    gives_all_beams: ClassVar[bool] = False

    @abstractmethod
    def decide_stream(self, *asked: bool | None) -> bool:
        """From what the body and its parameters say, where None is nothing."""

    def read_parameters(self, body: RequestBody, prompts: list[Any], *, details_by_default: bool) -> ParsedRequest:
        stream_outside = body.take("stream", bool)
        # Settings beside `parameters` are a common slip, and are taken too.
        given, outer = RequestBody(body.take("parameters", dict) or {}), body.settings(self.notices)
        self.take_adapter(given)
        stream = self.decide_stream(stream_outside, given.take("stream", bool))
        asks_details, self.explains = given.take("details", bool), given.flag("explain") or self.explains
        if (priority := given.take("priority", object)) is not None:
            self.priority = priority
        self.has_prefill, self._gives_prompt = given.flag("decoder_input_details"), given.flag("return_full_text")
        self.has_details = (details_by_default if asks_details is None else asks_details) or self.has_prefill
        top, grammar = given.take("top_n_tokens", int), given.take("grammar", dict)
        truncates = asks_truncation(given.take("truncation", object))
        # InferenceClient's summarization and translation put the settings one level further down.
        inner = RequestBody(given.take("generate_parameters", dict) or {}).settings(self.notices)
        settings = outer | given.settings(self.notices) | inner
        merge_setting(settings, "logprobs", top, "top_n_tokens")
        merge_structure(settings, "grammar", grammar, self.notices)
        if "truncate_prompt_tokens" in settings:
            settings.setdefault("truncation_side", "left")
        elif truncates:
            settings["truncate_prompt_tokens"] = truncation_length(self.tokenizer.model_max_length)
        # The runners-up are part of the reply.
        self._ranks = "best_of" in settings and "n" not in settings and not stream
        if self._ranks:
            settings["n"] = settings["best_of"]
        elif self.gives_all_beams and "num_beams" in settings and asks_details is not False and not stream:
            settings.setdefault("n", min(settings["num_beams"], self.model.max_n))
        self._top = settings.get("logprobs", 0)
        self.has_details |= max(settings.get("n", 1), settings.get("best_of", 1)) > 1 or "logprobs" in settings
        self.has_prefill |= "prompt_logprobs" in settings
        if self.has_details or stream:
            settings.setdefault("logprobs", 0)
        if self.has_prefill:
            settings.setdefault("prompt_logprobs", 0)
        return ParsedRequest(prompts, settings, stream)

    @classmethod
    def overflow_error(cls, overflow: ContextLengthError) -> tuple[int, Json]:
        # litellm looks for TGI's words, in the replies of SageMaker's endpoints too.
        known = f"`inputs` tokens + `max_new_tokens` must be <= {overflow.limit}"
        return cls.error(400, f"Input validation error: {known}, and are {requested_in_words(overflow)}. {overflow}")

    def answer(self, index: int, result: RequestOutput) -> Json:
        """The best output is on top."""
        outputs = result.outputs
        if self._ranks and outputs[0].score is None:
            outputs = sorted(outputs, key=lambda each: -mean_logprob(each.cumulative_logprob or 0, each.token_ids))
        answer: Json = {"generated_text": self._full_text(index, outputs[0])}
        if self.has_details or len(outputs) > 1:
            answer["details"] = self._sequence(index, result, outputs[0])
        if len(outputs) > 1:
            others = (
                {"generated_text": self._full_text(index, each), **self._sequence(index, result, each)}
                for each in outputs[1:]
            )
            answer["details"]["best_of_sequences"] = list(others)
        return answer | self.seed_of(result) | self.provenance([result])

    def token_chunks(
        self, index: int, delta: RequestOutput, so_far: RequestOutput
    ) -> Iterator[tuple[CompletionOutput, int, Json]]:
        """For each token: its whole output, its number from 1, and the chunk."""
        for output in delta.outputs:
            whole = next(each for each in so_far.outputs if each.index == output.index)
            pairs: list[Any] = list(zip(output.token_ids, output.logprobs or (), strict=True)) or [(-1, None)]
            tokens = [self._token(*pair) for pair in pairs]
            _share_out(output.text, tokens)
            for to_come, token, (_, entries) in zip(reversed(range(len(pairs))), tokens, pairs, strict=True):
                number = len(whole.token_ids) - to_come
                chunk: Json = {"token": token, **(self.seed_of(delta) if number <= 1 else {})}
                if self._top and entries:
                    chunk["top_tokens"] = self._likeliest(entries)
                if output.finish_reason and not to_come:
                    chunk |= {
                        "generated_text": self._full_text(index, whole),
                        "details": self.summary(index, delta, whole),
                        **self.seed_of(delta),
                        **self.provenance([delta]),
                    }
                yield whole, number, chunk

    def _full_text(self, index: int, output: CompletionOutput) -> str:
        return f"{self.request.prompts[index]}{output.text}" if self._gives_prompt else output.text

    def summary(self, index: int, result: RequestOutput, output: CompletionOutput) -> Json:
        stop_kind = "eos_token" if output.stop_reason is None else "stop_sequence"
        score = {} if output.score is None else {"score": finite(output.score)}
        return {
            "finish_reason": "length" if output.finish_reason == "length" else stop_kind,
            "generated_tokens": len(output.token_ids),
            "seed": self.seed_of(result).get("seed"),
            "input_length": len(result.prompt_token_ids),
            **score,
        }

    def _sequence(self, index: int, result: RequestOutput, output: CompletionOutput) -> Json:
        entries: Sequence[Any] = output.logprobs or [None] * len(output.token_ids)
        scored = result.decoder_prompt_token_ids or result.prompt_token_ids
        prefill = list(map(self._token, scored, result.prompt_logprobs or ()))
        details = {
            **self.summary(index, result, output),
            "prefill": prefill,
            "tokens": list(map(self._token, output.token_ids, entries)),
        }
        return details | {"top_tokens": list(map(self._likeliest, entries))} if self._top else details

    def _token(self, token: int, entries: dict[int, Logprob] | None) -> Json:
        logprob = entries and finite(entries[token].logprob)
        text = "" if token < 0 else self.tokenizer.token_text(token)
        is_special = token < 0 or token in self.tokenizer.special_ids
        return {"id": token, "text": text, **dict.fromkeys(self.logprob_keys, logprob), "special": is_special}

    def _likeliest(self, entries: dict[int, Logprob]) -> list[Json]:
        return [self._token(token, entries) for token in ranked(entries)[: self._top]]


def _share_out(text: str, tokens: list[Json]) -> None:
    """Replaces the tokens' spellings with texts that join to `text`. The last ordinary token takes what is left."""
    last = next((token for token in reversed(tokens) if not token["special"]), tokens[-1])
    for token in tokens:
        spellings = [text] if token is last else [token["text"], token["text"].lstrip(), ""]
        token["text"] = next(filter(text.startswith, spellings))
        text = text.removeprefix(token["text"])
