"""The public API: joins an engine to a backend."""

import logging
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from samewise.engine import Engine, Limits, Scheduler
from samewise.errors import GenerationError, InputError, brief
from samewise.frontend import Job, Planner, Profile, calls, shapes
from samewise.frontend.calls import Bar
from samewise.frontend.inputs import ChatStyle, as_prompts
from samewise.frontend.planner import Params
from samewise.frontend.runners import open_runner
from samewise.outputs import BeamSearchOutput, RequestOutput
from samewise.prompts import Conversation, Prompt, SingletonPrompt
from samewise.settings import BeamSearchParams, SamplingParams
from samewise.settings.explanation import Explanation
from samewise.settings.notices import inherited_params
from samewise.settings.options import read_options
from samewise.text import Tokenizer

__all__ = ["LLM"]

_log = logging.getLogger("samewise")

_SCORE_SETTINGS = (
    "logprobs",
    "logprobs_mode",
    "temperature",
    "truncate_prompt_tokens",
    "truncation_side",
    "decoder_start_token_id",
)


class LLM:
    """A model, from a hub id or a folder, and the engine that runs it. Any number of threads may share one.

    docs/settings.md lists the `options`, and the `settings` that the methods take.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        values, notices = read_options(options)
        self._profile = profile = Profile(model, values)
        _ = profile.tokenizer, profile.chat_template  # A fault in these should show before the weights download.
        runner = open_runner(profile, values)
        limits = Limits(values["max_num_seqs"], values["max_num_batched_tokens"], values["enable_prefix_caching"])
        self._engine = Engine(Scheduler(runner, limits))
        self._planner = Planner(profile, runner.pages, values["seed"])
        self._finalize = weakref.finalize(self, self._engine.close)
        is_fallback = values["backend"] == "auto" and profile.family is None
        level = logging.WARNING if is_fallback else logging.INFO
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

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: Bar = None,
        **settings: Any,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. Keywords go on top of `sampling_params`, or of the model's file."""
        return calls.complete(
            self._engine, self._planner.completions(as_prompts(prompts), sampling_params, settings), use_tqdm
        )

    def stream(
        self, prompt: Prompt | Conversation, sampling_params: SamplingParams | None = None, **settings: Any
    ) -> Iterator[RequestOutput]:
        """Yields what is new of one prompt's or conversation's output. Closing the iterator stops the work."""
        prompts = as_prompts(prompt)
        if prompts and isinstance(prompts[0], Mapping) and "role" in prompts[0]:
            [job] = self._planner.chats([prompts], sampling_params, settings, ChatStyle())
        elif len(prompts) == 1:
            [job] = self._planner.completions(prompts, sampling_params, settings)
        else:
            raise InputError(f"stream takes one prompt, not {len(prompts)}. Use generate for many.")
        return self._stream(job)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: Bar = None,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or many. By default it runs until EOS or the end of the context."""
        style = ChatStyle(chat_template, add_generation_prompt, continue_final_message, tools, chat_template_kwargs)
        is_many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        jobs = self._planner.chats(messages if is_many else [messages], sampling_params, settings, style)
        return calls.complete(self._engine, jobs, use_tqdm)

    def beam_search(
        self, prompts: Prompt | Iterable[Prompt], params: BeamSearchParams, *, use_tqdm: Bar = None
    ) -> list[BeamSearchOutput]:
        """vLLM's form of `generate(num_beams=..., n=...)`, with every beam. The search is transformers'."""
        if not isinstance(params, BeamSearchParams):
            raise InputError(f"params must be a samewise.BeamSearchParams, not {brief(params)}.")
        given = SamplingParams(**vars(params), n=params.beam_width, do_sample=False, logprobs=0)
        jobs = self._planner.completions(as_prompts(prompts), given, {})
        results = calls.complete(self._engine, jobs, use_tqdm)
        return [shapes.as_beams(job, result, params.length_penalty) for job, result in zip(jobs, results, strict=True)]

    def score(
        self,
        prompts: Prompt | Iterable[Prompt],
        targets: SingletonPrompt | Iterable[SingletonPrompt],
        *,
        use_tqdm: Bar = None,
        **settings: Any,
    ) -> list[RequestOutput]:
        """Outputs that hold the targets, with the logprobs that the model gives them. One prompt may serve all targets.

        A target's text is tokenized by itself, and only for an encoder-decoder with special tokens, as its labels are.
        """
        each_prompt, each_target = as_prompts(prompts), as_prompts(targets)
        if len(each_prompt) == 1:
            each_prompt *= len(each_target)
        if len(each_prompt) != len(each_target):
            raise InputError(f"There are {len(each_target)} targets for {len(each_prompt)} prompts. Give one for each.")
        given = vars(SamplingParams(**settings))
        if extra := [name for name in given if name not in _SCORE_SETTINGS]:
            raise InputError(f"score does not take {extra[0]}. It takes {', '.join(_SCORE_SETTINGS)}.")
        given |= {"prompt_logprobs": given.pop("logprobs", 0), "max_tokens": 0, "generation_config": "none"}
        jobs = self._planner.scorings(each_prompt, each_target, given)
        try:
            return list(map(shapes.as_scoring, jobs, calls.complete(self._engine, jobs, use_tqdm)))
        except GenerationError as error:
            error.results = [
                result and shapes.as_scoring(job, result) for job, result in zip(jobs, error.results, strict=True)
            ]
            raise

    def explain(
        self,
        sampling_params: SamplingParams | None = None,
        *,
        prompt: Prompt | None = None,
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

    def reset_prefix_cache(self) -> bool:
        """No later request reuses earlier work."""
        self._engine.post(lambda scheduler: scheduler.cache.forget())
        return True

    def close(self) -> None:
        """Frees the weights and the threads. Requests in flight fail."""
        self._finalize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(self, job: Job) -> Iterator[RequestOutput]:
        # As a method, it keeps this LLM alive while the stream is.
        yield from calls.stream(self._engine, job)
