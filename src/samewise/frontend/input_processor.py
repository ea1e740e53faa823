"""From a call's prompts and settings to requests. Whatever can be refused is refused here, before anything runs."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from samewise.backends.runner import Source
from samewise.decoding.callbacks import Callbacks
from samewise.decoding.request import LoadedLora, Request, TokenLists
from samewise.engine.engine import Engine
from samewise.errors import ContextLengthError, InputError, Notice, brief
from samewise.frontend.chat import ChatStyle, tokenize_chat
from samewise.frontend.constraints import ConstraintCache
from samewise.frontend.loras import LoraCache
from samewise.frontend.model_spec import ModelSpec
from samewise.frontend.prompts import TRUNCATE, TokenizedPrompt, fix_for_length, tokenize_prompt, tokenize_single
from samewise.frontend.reply_plans import ReplyPlanner
from samewise.frontend.translation import resolve_languages, source_prefix
from samewise.settings import SamplingParams, Setting
from samewise.settings.explanation import Explanation, explain
from samewise.settings.kinds import PRIORITY, to_python
from samewise.settings.layers import Use
from samewise.settings.lengths import LengthBudget, fit_lengths, longest_prompt
from samewise.settings.notices import describe
from samewise.settings.resolve import ResolvedParams, resolve
from samewise.settings.transformers_keywords import is_generation_config, spelt_out, truncation_length
from samewise.tokenization.replies.plan import ReplyPlan

GivenParams = SamplingParams | Sequence[SamplingParams | None] | None

_SEED_BITS = 53  # What a JSON reader keeps of a number.
_CHECKED_STOPS = 16
_SCORE_SETTINGS = (
    *("logprobs", "logprobs_mode", "temperature", "truncate_prompt_tokens", "truncation_side"),
    *("decoder_start_token_id", "src_lang", "tgt_lang"),
)


class InputProcessor:
    """Without an `engine`, the cache's size sets no limit, and there are no adapters."""

    def __init__(self, spec: ModelSpec, engine: Engine | None = None) -> None:
        self._spec, seed = spec, spec.options.seed
        self._room = (engine.core.kv_cache.needs, engine.core.runner.num_pages) if engine else None
        self._loras = LoraCache(spec, engine) if engine else None
        self._seeds = random.SystemRandom() if seed in (None, -1) else random.Random(str(seed))
        self._ids = count()
        self._constraints = ConstraintCache(spec)
        self._replies = ReplyPlanner(spec)
        self._token_lists: WeakKeyDictionary[ResolvedParams, TokenLists] = WeakKeyDictionary()

    def process(
        self,
        prompts: Sequence[Any],
        given: GivenParams,
        keywords: Mapping[str, Any],
        *,
        chat: ChatStyle | None = None,
        targets: Sequence[Any] = (),
    ) -> list[Request]:
        """A request for each prompt, or none at all. They are conversations if there is a `chat` style."""
        self.refuse_text()
        use: Use = "chat" if chat else "text"
        keywords = dict(keywords)
        priorities = read_priorities(keywords.pop("priority", None), len(prompts))
        callbacks = Callbacks.take(keywords)
        loras = self.loras_for(keywords.pop("lora_request", None), len(prompts))
        if not isinstance(given, list | tuple):
            each_params = [self.resolve(given, keywords, use)] * len(prompts)
        elif len(given) == len(prompts):
            distinct = {id(each): each for each in given}
            resolved = {key: self.resolve(each, keywords, use) for key, each in distinct.items()}
            each_params = [resolved[id(each)] for each in given]
        else:
            raise InputError(
                f"There are {len(given)} SamplingParams for {len(prompts)} prompts. Give one for all, or one for each."
            )
        requests = []
        for index, (prompt, params) in enumerate(zip(prompts, each_params, strict=True)):
            with blaming("Prompt", index, len(prompts)):
                if targets and targets[index] is None:
                    raise InputError("The target is None, but must be a text or a list of token ids.")
                request = self.request(prompt, params, chat, targets[index] if targets else None)
            request = with_lora(request, loras[index])
            if callbacks and request.max_tokens:
                request = replace(request, callbacks=replace(callbacks, batch_id=index))
            requests.append(replace(request, priority=priorities[index]) if priorities[index] else request)
        # Last, so that a refused call uses up no seeds.
        return list(map(self.seeded, requests))

    def seeded(self, request: Request) -> Request:
        return with_seed(request, lambda: self._seeds.getrandbits(_SEED_BITS))

    def loras_for(self, given: Any, num_prompts: int) -> Sequence[LoadedLora | None]:
        return self._loras.for_prompts(given, num_prompts) if self._loras else [None] * num_prompts

    def resolve(self, given: Any, keywords: Mapping[str, Any], use: Use) -> ResolvedParams:
        """The resolver's result, checked against the tokenizer and with its notices."""
        if is_generation_config(given):
            given, keywords = None, {**keywords, "generation_config": given}
        if not isinstance(given, SamplingParams | None):
            raise InputError(
                f"sampling_params must be a samewise.SamplingParams, not {brief(given)}. Keywords work too."
            )
        spec = self._spec
        keywords = spelt_out(keywords, for_speech=spec.defaults.for_speech)
        if keywords.pop("truncation", None) not in (None, False, "do_not_truncate"):
            keywords.setdefault(
                "truncate_prompt_tokens", truncation_length(spec.tokenizer.model_max_length, spec.max_model_len)
            )
        params = resolve(spec.defaults, given, keywords, use)
        if (spec.dims.has_encoder and not spec.dims.features) or params.src_lang or params.tgt_lang:
            params = resolve_languages(params, spec.tokenizer)
        notices = list(describe(params, spec.defaults, from_object=given is not None))
        for stop in (params.stop or ())[:_CHECKED_STOPS]:
            if not spec.tokenizer.can_write(stop):
                text = f"The stop string {brief(stop)} has no effect: this model cannot write it."
                notices.append(Notice("no_effect", text))
        if constraint := self._constraints.get(params):  # A bad one is the call's fault, and not its first prompt's.
            notices += constraint.notices
        return params.updated(*notices)

    def request(
        self, prompt: Any, params: ResolvedParams, chat: ChatStyle | None = None, target: Any = None
    ) -> Request:
        """A sampled one still needs `with_seed`. One with a `target` needs the `score_settings`."""
        self.refuse_text()
        spec, must_fit = self._spec, self._must_fit(params)
        if chat:
            tokenized = tokenize_chat(spec, prompt, chat, must_fit=must_fit)
        else:
            tokenized = tokenize_prompt(spec, prompt, must_fit=must_fit)
        if target is not None:
            return self._score_request(tokenized, target, params)
        plan = self._replies.plan(prompt, chat, tokenized, params) if chat else None
        return self._build_request(tokenized, params, plan=plan)

    def speech_request(self, params: ResolvedParams, prompt_ids: list[int]) -> Request:
        """What a recording's windows have in common. A window may fill the decoder, so the cache must hold that."""
        spec = self._spec
        assert spec.dims.features
        if not (budget := self._length_budget(spec.dims.features.rows, params.num_sequences)).is_context:
            raise InputError(
                f"A window may need {spec.max_model_len} tokens, but {budget.name} is {budget.tokens}. "
                "Raise kv_cache_memory_bytes, or use fewer beams."
            )
        return Request(
            id=str(next(self._ids)),
            text=None,
            source=None,
            prompt_ids=prompt_ids,
            params=params,
            tokenizer=spec.tokenizer,
            vocab_size=spec.dims.vocab_size,
            continues_text=False,
            constraint=self._constraints.get(params),
            token_lists=TokenLists.of(params, spec.tokenizer),
            prompt_logprobs_start=1,
        )

    def explain(self, prompt: Any, given: SamplingParams | None, keywords: Mapping[str, Any], use: Use) -> Explanation:
        spec = self._spec
        params = fitted = self.resolve(given, keywords, use)
        if prompt is not None and use == "chat":
            conversation = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            fitted = self.request(conversation, params, ChatStyle()).params
        elif prompt is not None:
            fitted = self.request(prompt, params).params
        bad_word_ids = spec.tokenizer.word_ids(params.bad_words) if params.bad_words else []
        return explain(params, fitted, list(spec.tasks), spec.prefix, bad_word_ids, has_encoder=spec.dims.has_encoder)

    def refuse_text(self) -> None:
        if self._spec.dims.features:
            raise InputError(
                f"{self._spec.name} reads sound, and no text. "
                "Use LLM.transcribe, `samewise transcribe` or /v1/audio/transcriptions."
            )

    def _score_request(self, tokenized: TokenizedPrompt, target: Any, params: ResolvedParams) -> Request:
        """The target goes on the end of the prompt, and only its tokens get prompt logprobs."""
        spec = self._spec
        scored = tokenize_single(spec, target, special_tokens=spec.dims.has_encoder, role="target", must_fit=True)
        tokenized.notices += scored.notices
        ids = (
            spec.tokenizer.languages.marked(scored.token_ids, params.tgt_lang) if params.tgt_lang else scored.token_ids
        )
        return self._build_request(tokenized, params, ids)

    def _build_request(
        self,
        prompt: TokenizedPrompt,
        params: ResolvedParams,
        target: list[int] | None = None,
        plan: ReplyPlan | None = None,
    ) -> Request:
        spec, rollout = self._spec, self._spec.defaults.rollout
        if rollout and not rollout.has_length and params.layer_of("max_tokens", "max_length").source == "default":
            raise InputError(
                "In rollout mode a length must be given. Pass max_tokens, "
                "or set up the engine with rollout_max_tokens or max_model_len."
            )
        prefix = source_prefix(params, spec.tokenizer, prompt.token_ids)
        ids = prefix + self._truncate(prompt, params, len(target or ()), len(prefix))
        if params.src_lang:
            ids = spec.tokenizer.languages.marked(ids, params.src_lang)
        if not ids:
            raise InputError("The prompt is empty, and this model has nothing to start from. Give it some text.")
        source_ids, context = (ids, self._decoder_prompt(prompt, params)) if spec.dims.has_encoder else (None, ids)
        if source_ids and len(source_ids) > spec.max_model_len:
            fix = fix_for_length(spec, "prompt")
            text = f"The source has {len(source_ids)} tokens, and the limit is {spec.max_model_len}. {fix}."
            raise ContextLengthError(text, spec.max_model_len, len(source_ids))
        prompt_ids = context + (target or [])
        budget = self._length_budget(len(source_ids or ()), params.num_sequences)
        fitted = fit_lengths(params.updated(*prompt.notices), len(prompt_ids), budget)
        if constraint := self._constraints.get(params, plan):
            fitted = fitted.updated(*(notice for notice in constraint.notices if notice not in fitted.notices))
        if params not in self._token_lists:
            self._token_lists[params] = TokenLists.of(params, spec.tokenizer)
        return Request(
            id=str(next(self._ids)),
            text=prompt.text,
            source=Source(source_ids) if source_ids else None,
            prompt_ids=prompt_ids,
            params=fitted,
            tokenizer=spec.tokenizer,
            vocab_size=spec.dims.vocab_size,
            continues_text=prompt.continues_text and not self._constraints.starts_text(params),
            constraint=constraint,
            token_lists=self._token_lists[params],
            prompt_logprobs_start=1 if target is None else len(context),
            reply_plan=plan,
        )

    def _must_fit(self, params: ResolvedParams) -> bool:
        """Whether a prompt that is longer than the context stays so."""
        return params.truncate_prompt_tokens is None or params.truncate_prompt_tokens > self._spec.max_model_len

    def _truncate(self, prompt: TokenizedPrompt, params: ResolvedParams, target_length: int, prefix: int) -> list[int]:
        spec, length = self._spec, params.truncate_prompt_tokens
        if length is None:
            return prompt.token_ids
        if length == -1 and spec.dims.has_encoder:
            length = spec.max_model_len
        elif length == -1:
            length = max(longest_prompt(params, spec.max_model_len) - target_length, 1)
        side = params.truncation_side or spec.tokenizer.truncation_side
        ids = spec.tokenizer.truncate(prompt.token_ids, length - prefix, side)
        if len(ids) < len(prompt.token_ids):
            text = f"The prompt was cut on the {side}, from {len(prompt.token_ids)} tokens to {len(ids)}."
            prompt.notices.append(Notice("prompt_truncated", text))
        return ids

    def _decoder_prompt(self, prompt: TokenizedPrompt, params: ResolvedParams) -> list[int]:
        start = params.bos_token_id if params.decoder_start_token_id is None else params.decoder_start_token_id
        if start is None:
            raise InputError(f"{self._spec.name} names no token to start its decoder. Give decoder_start_token_id.")
        return prompt.decoder_ids if prompt.decoder_ids[:1] == [start] else [start, *prompt.decoder_ids]

    def _length_budget(self, source_length: int, num_sequences: int) -> LengthBudget:
        """A request must fit the cache with nothing shared, so that every request can finish."""
        context = self._spec.max_model_len
        if self._room:
            needs, num_pages = self._room
            pages_each = max(num_pages - needs.of_source(source_length), 0) // num_sequences
            if (tokens := needs.longest_sequence(pages_each, context)) < context:
                sharing = f"{num_sequences} sequences" if num_sequences > 1 else "this request"
                sharing += f" beside the source's {source_length} tokens" if source_length else ""
                fix = "Raise kv_cache_memory_bytes, or ask for less."
                return LengthBudget(tokens, f"the cache's room, for {sharing},", fix, is_context=False)
        if source_length:
            return LengthBudget(
                context, "the decoder's context", "Ask for fewer tokens, or shorten the decoder's prompt."
            )
        return LengthBudget(context, "the context", f"{TRUNCATE}, or ask for fewer tokens.")


@contextmanager
def blaming(kind: str, index: int, count: int) -> Iterator[None]:
    """Says which of a call's prompts or recordings a mistake is in."""
    try:
        yield
    except InputError as error:
        error.prompt_index, error.reason = index, str(error)
        if count > 1:
            error.args = (f"{kind} {index + 1} of {count}: {error}",)
        raise


def score_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a request that scores a target, from the few that its caller may give."""
    given = vars(SamplingParams(**settings))
    if extra := [name for name in given if name not in _SCORE_SETTINGS]:
        raise InputError(f"score does not take {extra[0]}. It takes {', '.join(_SCORE_SETTINGS)}.")
    count = given.pop("logprobs", 0)
    return given | {"prompt_logprobs": count, "max_tokens": 0, "generation_config": "none"}


def read_priorities(given: Any, num_prompts: int) -> list[int]:
    if not isinstance(given := to_python(given), list | tuple | range):
        return [0 if given is None else PRIORITY.parse("priority", given)] * num_prompts
    if len(given) != num_prompts:
        raise InputError(
            f"There are {len(given)} priorities for {num_prompts} prompts. Give one for all, or one for each."
        )
    return [PRIORITY.parse("A priority", each) for each in given]


def with_lora(request: Request, lora: LoadedLora | None) -> Request:
    return replace(request, lora=lora, params=request.params.updated(*lora.notices)) if lora else request


def with_seed(request: Request, draw: Callable[[], int]) -> Request:
    if not (request.params.do_sample or request.params.falls_back) or request.params.seed not in (None, -1):
        return request
    return replace(request, params=request.params.updated(seed=Setting(draw(), "default")))
