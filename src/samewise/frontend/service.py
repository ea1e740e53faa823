"""All that `LLM` and `AsyncLLM` share: everything but the waiting."""

import logging
import os
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Self

from samewise.engine import Engine, Limits, Scheduler, Stats
from samewise.errors import InputError, brief
from samewise.frontend import shapes
from samewise.frontend.inputs import ChatStyle, as_prompts, read_chat
from samewise.frontend.planner import Params, Planner
from samewise.frontend.profile import Profile
from samewise.frontend.runners import open_runner
from samewise.frontend.work import Work
from samewise.prompts import Conversation, Prompt
from samewise.settings import BeamSearchParams, SamplingParams
from samewise.settings.explanation import Explanation
from samewise.settings.notices import inherited_params
from samewise.settings.options import read_options
from samewise.text import Tokenizer

_log = logging.getLogger("samewise")

_SCORE_SETTINGS = (
    "logprobs",
    "logprobs_mode",
    "temperature",
    "truncate_prompt_tokens",
    "truncation_side",
    "decoder_start_token_id",
    "src_lang",
    "tgt_lang",
)


class ModelInfo(NamedTuple):
    name: str
    backend: str
    max_model_len: int
    vocab_size: int
    is_encoder_decoder: bool
    has_chat_template: bool


class Service:
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        values, notices = read_options(options)
        self._profile = profile = Profile(model, values)
        _ = profile.tokenizer, profile.chat_template  # A fault in these should show before the weights download.
        runner = open_runner(profile, values)
        self._limits = limits = Limits(
            values["max_num_seqs"],
            values["max_num_batched_tokens"],
            values["enable_prefix_caching"],
            values["enable_speculation"],
        )
        self._engine = Engine(Scheduler(runner, limits))
        self._planner = Planner(profile, runner.pages, values["seed"])
        self._finalize = weakref.finalize(self, self._engine.close)

        level = logging.WARNING if values["backend"] == "auto" and profile.family is None else logging.INFO
        _log.log(
            level,
            "%s runs on the %s backend (%s), %s.",
            profile.files.name,
            profile.backend.name,
            str(runner),
            profile.backend.reason,
        )
        for notice in notices:
            _log.warning("%s", notice)
        profile.log_defaults()

    @property
    def model_info(self) -> ModelInfo:
        profile, shape = self._profile, self._profile.shape
        return ModelInfo(
            profile.files.name,
            profile.backend.name,
            profile.context,
            shape.vocabulary,
            shape.has_encoder,
            profile.chat_template is not None,
        )

    def explain(
        self,
        sampling_params: SamplingParams | None = None,
        *,
        prompt: Prompt | Conversation | None = None,
        chat: bool = False,
        **settings: Any,
    ) -> Explanation:
        """What `generate`, or `chat`, would make of these settings. With a prompt, the lengths are fitted to it."""
        return self._planner.explain(prompt, sampling_params, settings, "chat" if chat else "text")

    def get_default_sampling_params(self) -> SamplingParams:
        """An object that decodes as a call without settings does."""
        return inherited_params(self._profile.defaults)

    def get_tokenizer(self) -> Tokenizer:
        """Its `encode`, `decode`, `eos_token_id` and the like agree with transformers'."""
        return self._profile.tokenizer

    def tokenize_chat(self, messages: Conversation, **style: Any) -> list[int]:
        """The ids that `chat` would run on. It takes the same keywords for the template."""
        return read_chat(self._profile, messages, ChatStyle(**style)).token_ids

    def get_stats(self) -> Stats:
        """Raises GenerationError once the engine is closed or has died."""
        return self._engine.stats()

    def reset_prefix_cache(self) -> bool:
        """No later request reuses earlier work."""
        self._engine.post(lambda scheduler: scheduler.cache.forget())
        return True

    @property
    def weights_version(self) -> int:
        return self._engine.scheduler.lifecycle.version

    def is_sleeping(self) -> bool:
        """Whether it refuses requests: also after a waking, for as long as its weights are discarded."""
        return self._engine.scheduler.lifecycle.refusal is not None

    def close(self) -> None:
        """Frees the weights and the threads. Requests in flight fail."""
        self._finalize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _completions(self, prompts: Any, params: Params, settings: Mapping[str, Any]) -> Work:
        return Work(self._planner.completions(as_prompts(prompts), params, settings))

    def _chats(self, messages: Any, params: Params, keywords: Mapping[str, Any]) -> Work:
        settings = dict(keywords)
        style = ChatStyle.take(settings)
        is_many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        return Work(self._planner.chats(messages if is_many else [messages], params, settings, style))

    def _single(self, prompt: Any, params: Params, settings: Mapping[str, Any]) -> Work:
        prompts = as_prompts(prompt)
        if prompts and isinstance(prompts[0], Mapping) and "role" in prompts[0]:
            return self._chats(prompts, params, settings)
        if len(prompts) != 1:
            raise InputError(f"stream takes one prompt, not {len(prompts)}. Use generate for many.")
        return self._completions(prompts, params, settings)

    def _beams(self, prompts: Any, params: BeamSearchParams) -> Work:
        if not isinstance(params, BeamSearchParams):
            raise InputError(f"params must be a samewise.BeamSearchParams, not {brief(params)}.")
        given = SamplingParams(**vars(params), n=params.beam_width, do_sample=False, logprobs=0)
        return self._completions(prompts, given, {})._replace(
            shape=partial(shapes.as_beams, length_penalty=params.length_penalty)
        )

    def _scorings(self, prompts: Any, targets: Any, settings: Mapping[str, Any]) -> Work:
        each_prompt, each_target = as_prompts(prompts), as_prompts(targets)
        if len(each_prompt) == 1:
            each_prompt *= len(each_target)
        if len(each_prompt) != len(each_target):
            raise InputError(f"There are {len(each_target)} targets for {len(each_prompt)} prompts. Give one for each.")
        given = vars(SamplingParams(**settings))
        if extra := [name for name in given if name not in _SCORE_SETTINGS]:
            raise InputError(f"score does not take {extra[0]}. It takes {', '.join(_SCORE_SETTINGS)}.")
        given |= {"prompt_logprobs": given.pop("logprobs", 0), "max_tokens": 0, "generation_config": "none"}
        return Work(self._planner.scorings(each_prompt, each_target, given), shapes.as_scoring)
