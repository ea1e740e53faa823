"""All that `LLM` and `AsyncLLM` share: everything but the waiting."""

import logging
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from samewise.audio.sounds import as_recordings
from samewise.backends.registry import load_runner
from samewise.backends.runner import AsyncRunner
from samewise.checkpoint.held import HeldFiles
from samewise.checkpoint.named_weights import NamedWeights
from samewise.decoding.request import Request
from samewise.engine.control import ControlOp, sleep_op, update_op
from samewise.engine.core import EngineCore
from samewise.engine.engine import Engine, Stats
from samewise.engine.speculation.speculator import DraftStats
from samewise.errors import InputError, NoticeLog, brief
from samewise.frontend.batch_encoding import as_prompts, take_prompts
from samewise.frontend.chat import ChatStyle, tokenize_chat
from samewise.frontend.defaults import log_defaults
from samewise.frontend.draft_model import find_draft_model, load_draft_model
from samewise.frontend.input_processor import GivenParams, InputProcessor, score_settings
from samewise.frontend.model_spec import ModelSpec
from samewise.frontend.speech.processor import SpeechProcessor
from samewise.inputs import Conversation, Prompt
from samewise.lora.request import LoRARequest
from samewise.settings import BeamSearchParams, SamplingParams
from samewise.settings.explanation import Explanation
from samewise.settings.notices import inherited_params
from samewise.settings.options import GPU_STEP_TOKENS, OPTIONS, read_options
from samewise.settings.vllm_options import names_a_storage
from samewise.tokenization import Tokenizer

_log = logging.getLogger("samewise")

Priority = int | Sequence[int] | None
"""Lower is sooner. One for all of a call's prompts, or one for each."""
Loras = LoRARequest | str | Sequence[LoRARequest | str | None] | None
"""An adapter, or its name in `lora_modules`. One for all of a call's prompts, or one for each."""


class ModelInfo(NamedTuple):
    name: str
    backend: str
    max_model_len: int
    vocab_size: int
    is_encoder_decoder: bool
    has_chat_template: bool


class BaseLLM:
    def __init__(self, model: str | os.PathLike[str] | HeldFiles, **options: Any) -> None:
        config = read_options(options)
        self._spec = spec = ModelSpec(model, config)
        _ = spec.tokenizer, spec.chat_template  # A fault in these should show before the weights download.
        draft = find_draft_model(spec)
        runner = load_runner(spec.backend, spec.checkpoint, spec.family, spec.dims, config)
        if draft:
            load_draft_model(draft, runner)
        if runner.is_on_gpu and options.get("max_num_batched_tokens") is None:
            config = replace(config, max_num_batched_tokens=GPU_STEP_TOKENS)
        self._engine = Engine(EngineCore(runner, config))
        self._processor = InputProcessor(spec, self._engine)
        self._speech_processor = SpeechProcessor(spec, self._processor) if spec.dims.features else None
        self._notice_log = NoticeLog()
        self._finalize = weakref.finalize(self, self._engine.close)

        level = logging.WARNING if config.backend == "auto" and spec.family is None else logging.INFO
        _log.log(
            level, "%s runs on the %s backend (%s), %s.", spec.name, spec.backend.name, str(runner), spec.backend.reason
        )
        if idle := [name for name, value in options.items() if name not in OPTIONS and value is not None]:
            _log.warning("These options of vLLM have no effect in samewise: %s.", ", ".join(idle))
        if config.gpu_memory_utilization and not runner.is_on_gpu:
            _log.warning("gpu_memory_utilization has no effect without a GPU. kv_cache_memory_bytes limits the cache.")
        if config.async_scheduling and not isinstance(runner, AsyncRunner):
            _log.warning("async_scheduling has no effect on the %s backend.", spec.backend.name)
        if names_a_storage(options.get("quantization")) and not spec.checkpoint.quantized_format:
            _log.warning(
                "quantization=%s has no effect, since %s is not stored that way. int8 and int4 round any model.",
                *(options["quantization"], spec.name),
            )
        log_defaults(spec.name, spec.defaults)

    @property
    def model_info(self) -> ModelInfo:
        spec, has_template = self._spec, self._spec.chat_template is not None
        return ModelInfo(
            spec.name, spec.backend.name, spec.max_model_len, spec.dims.vocab_size, spec.dims.has_encoder, has_template
        )

    def explain(
        self,
        sampling_params: SamplingParams | None = None,
        *,
        prompt: Prompt | Conversation | None = None,
        chat: bool = False,
        **settings: Any,
    ) -> Explanation:
        """What `generate`, or `chat`, would make of these settings. With a prompt, the lengths are fitted to it.

        For a Whisper it explains `transcribe`, whose prompt is a setting: the text before the speech.
        """
        if self._speech_processor and not chat:
            return self._speech_processor.explain(prompt, sampling_params, settings)
        return self._processor.explain(prompt, sampling_params, settings, "chat" if chat else "text")

    def get_default_sampling_params(self) -> SamplingParams:
        """An object that decodes as a call without settings does."""
        return inherited_params(self._spec.defaults)

    def get_tokenizer(self) -> Tokenizer:
        """Its `encode`, `decode`, `eos_token_id` and the like agree with transformers'."""
        return self._spec.tokenizer

    def tokenize_chat(self, messages: Conversation, **style: Any) -> list[int]:
        """The ids that `chat` would run on. It takes the same keywords for the template, and logs the notices."""
        tokenized = tokenize_chat(self._spec, messages, ChatStyle(**style))
        self._notice_log.log(tokenized.notices)
        return tokenized.token_ids

    def get_stats(self) -> Stats:
        """Raises GenerationError once the engine is closed or has died."""
        return self._engine.stats()

    def get_draft_stats(self) -> DraftStats:
        """Since the engine started."""
        return self._engine.core.scheduler.speculator.stats

    def reset_prefix_cache(self) -> bool:
        """No later request reuses earlier work."""
        self._engine.post(lambda core: core.kv_cache.reset_prefix_cache())
        return True

    @property
    def weights_version(self) -> int:
        return self._engine.core.state.weights_version

    def is_sleeping(self) -> bool:
        """Whether it refuses requests: also after a waking, for as long as its weights are discarded."""
        return self._engine.core.state.refusal is not None

    def close(self) -> None:
        """Frees the weights and the threads. Requests in flight fail."""
        self._finalize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _speech(self) -> SpeechProcessor:
        if not self._speech_processor:
            raise InputError(
                f"{self._spec.name} reads text, and no sound. Use a Whisper, such as openai/whisper-small."
            )
        return self._speech_processor

    def _one_recording(self, given: Any) -> list[Any]:
        if len(recordings := as_recordings(given)) != 1:
            raise InputError(f"transcribe_stream takes one recording, not {len(recordings)}. Use transcribe for many.")
        return recordings

    def _update_op(self, weights: NamedWeights, version: int | None, abort: bool) -> ControlOp:
        self._refuse_if_quantized("takes no updates of its weights. Load the original model to update it.")
        return update_op(weights, version, abort)

    def _sleep_op(self, level: int, mode: str) -> ControlOp:
        if level == 2:
            self._refuse_if_quantized("takes no updates, so level 2 would lose its weights. Sleep at level 1.")
        return sleep_op(level, mode)

    def _refuse_if_quantized(self, reason: str) -> None:
        if kind := self._spec.checkpoint.quantized_format:
            raise InputError(f"{self._spec.name} is stored as {kind}, and {reason}")

    def _generate_requests(self, prompts: Any, params: GivenParams, keywords: Mapping[str, Any]) -> list[Request]:
        settings = dict(keywords)
        return self._processor.process(take_prompts(prompts, settings), params, settings)

    def _chat_requests(self, messages: Any, params: GivenParams, keywords: Mapping[str, Any]) -> list[Request]:
        settings = dict(keywords)
        style = ChatStyle.take(settings)
        is_many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        return self._processor.process(messages if is_many else [messages], params, settings, chat=style)

    def _stream_requests(self, prompt: Any, params: GivenParams, settings: Mapping[str, Any]) -> list[Request]:
        prompts = as_prompts(prompt)
        if prompts and isinstance(prompts[0], Mapping) and "role" in prompts[0]:
            return self._chat_requests(prompts, params, settings)
        if len(prompts) != 1:
            raise InputError(f"stream takes one prompt, not {len(prompts)}. Use generate for many.")
        return self._generate_requests(prompts, params, settings)

    def _beam_requests(self, prompts: Any, params: BeamSearchParams, priority: Priority, lora: Loras) -> list[Request]:
        if not isinstance(params, BeamSearchParams):
            raise InputError(f"params must be a samewise.BeamSearchParams, not {brief(params)}.")
        given = SamplingParams(**vars(params), n=params.beam_width, do_sample=False, logprobs=0)
        return self._generate_requests(prompts, given, {"priority": priority, "lora_request": lora})

    def _score_requests(self, prompts: Any, targets: Any, keywords: Mapping[str, Any]) -> list[Request]:
        settings = dict(keywords)
        # To transformers' forward pass, this is the labels' mask.
        target_mask = None if "decoder_input_ids" in settings else settings.pop("decoder_attention_mask", None)
        each_prompt = take_prompts(prompts, settings)
        each_target = (
            as_prompts(targets) if target_mask is None else take_prompts(targets, {"attention_mask": target_mask})
        )
        if len(each_prompt) == 1:
            each_prompt *= len(each_target)
        elif len(each_target) == 1:
            each_target *= len(each_prompt)
        if len(each_prompt) != len(each_target):
            raise InputError(
                f"There are {len(each_target)} targets for {len(each_prompt)} prompts. Give one, or one for each."
            )
        of_the_call = {name: settings.pop(name, None) for name in ("priority", "lora_request")}
        return self._processor.process(each_prompt, None, score_settings(settings) | of_the_call, targets=each_target)
