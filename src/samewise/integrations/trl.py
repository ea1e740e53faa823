"""Rollouts for TRL: `GRPOTrainer(..., rollout_func=rollout_func)`."""

import inspect
import random
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from samewise.errors import InputError
from samewise.inputs import TokensPrompt
from samewise.integrations.policy import plain_weights, save_plain
from samewise.llm import LLM
from samewise.outputs import CompletionOutput
from samewise.settings import SamplingParams
from samewise.settings.options import read_options

__all__ = ["make_rollout_func", "rollout_func"]

RolloutFunc = Callable[[Sequence[Any], Any], dict[str, Any]]

_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_WHOLE_CACHE = 1 << 40


def make_rollout_func(**options: Any) -> RolloutFunc:
    """`options` are those of `LLM`. The engine is made from the trainer's own model, at the first call."""
    options = {**options, "rollout": True}
    read_options(options)
    engines: weakref.WeakKeyDictionary[Any, _RolloutEngine] = weakref.WeakKeyDictionary()

    def rollout_func(prompts: Sequence[Any], trainer: Any) -> dict[str, Any]:
        if trainer in engines:
            # At every call: the step count does not show a reloaded checkpoint.
            engines[trainer].llm.update_weights(plain_weights(trainer.model), version=trainer.state.global_step)
        else:
            engines[trainer] = _RolloutEngine(trainer, options)
        return engines[trainer].roll_out(prompts, trainer)

    return rollout_func


class _RolloutEngine:
    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        deepspeed = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
        if trainer.is_fsdp_enabled or getattr(deepspeed, "zero_stage", 0) == 3:
            raise InputError("samewise needs the whole model on each rank. Train with DDP, or ZeRO up to stage 2.")
        if _has_tools(trainer):
            if "sampling_mask" not in inspect.signature(trainer._tool_call_loop).parameters:
                raise InputError("This version of TRL has another tool loop than samewise knows. Install trl 1.20.")
            # Every turn goes on from the last, and each update empties the cache.
            options = {"prefix_cache_tokens": _WHOLE_CACHE, **options}
        with TemporaryDirectory(prefix="samewise-") as folder:
            save_plain(trainer.model, trainer.processing_class, Path(folder))
            self.llm = LLM(folder, **options)
        self._step, self._calls = -1, Counter[bool]()

    def roll_out(self, prompts: Sequence[Any], trainer: Any) -> dict[str, Any]:
        prompt_ids, seeds = trainer._tokenize_prompts(list(prompts))[0], self._seeds(trainer)
        prompt_ids, settings = list(map(list, prompt_ids)), _settings(trainer)
        if _has_tools(trainer):
            # TRL calls a rollout function for the first turn only, and this method of its own for the later ones.
            trainer._generate_single_turn = partial(self._next_turn, prompt_ids, settings, seeds)
        outputs = self._sample(prompt_ids, [settings["max_tokens"]] * len(prompt_ids), settings, seeds)
        completion_ids = [output.token_ids for output in outputs]
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": list(map(_logprobs, outputs))}

    def _next_turn(
        self,
        first_prompts: list[list[int]],
        settings: dict[str, Any],
        seeds: random.Random,
        histories: list[list[int]],
        *_: Any,
        **__: Any,
    ) -> tuple[list[list[int]], list[list[float]], None]:
        """Each history is a first prompt, and then the very ids of the turns and of the tools' results since."""
        lengths = []
        for ids in histories:
            start = max((len(first) for first in first_prompts if ids[: len(first)] == first), default=len(ids))
            lengths.append(settings["max_tokens"] and max(settings["max_tokens"] - (len(ids) - start), 1))
        outputs = self._sample(histories, lengths, settings, seeds)
        return [output.token_ids for output in outputs], list(map(_logprobs, outputs)), None

    def _sample(
        self, prompts: list[list[int]], lengths: list[int | None], settings: dict[str, Any], seeds: random.Random
    ) -> list[CompletionOutput]:
        # TRL has repeated each prompt already. A run of copies is one request, whose samples share its prefill.
        requests, params = [], []
        for (ids, length), run in groupby(zip(prompts, lengths, strict=True)):
            room = max(self.llm.model_info.max_model_len - len(ids), 1)
            own = {"max_tokens": min(length or room, room), "n": len(list(run)), "seed": seeds.getrandbits(53)}
            requests.append(TokensPrompt(prompt_token_ids=ids))
            params.append(SamplingParams(**settings | own))
        return [output for result in self.llm.generate(requests, params, use_tqdm=False) for output in result.outputs]

    def _seeds(self, trainer: Any) -> random.Random:
        """Each rank and call has its own, and a run that resumes at a step draws what the unbroken one drew."""
        step, trains = trainer.state.global_step, bool(trainer.model.training)
        if step != self._step:
            self._step, self._calls = step, Counter()
        self._calls[trains] += 1  # Evaluation counts apart, since a resumed run skips the one before it.
        rank = trainer.accelerator.process_index
        return random.Random(f"{trainer.args.seed} {rank} {step} {trains} {self._calls[trains]}")


def _settings(trainer: Any) -> dict[str, Any]:
    eos = getattr(trainer, "eos_token_ids", None) or trainer.processing_class.eos_token_id
    settings = {name: getattr(trainer.args, name) for name in _SETTINGS}
    settings |= {"max_tokens": trainer.args.max_completion_length, "eos_token_id": eos, "logprobs": 0}
    extra = vars(SamplingParams(**trainer.args.generation_kwargs or {}))
    if taken := extra.keys() & {"n", "seed", "best_of", "num_beams", "logprobs"}:
        raise InputError(f"generation_kwargs cannot set {min(taken)}: each entry gets one sample of its own.")
    return {**settings, "detokenize": "stop" in extra, **extra}


def _has_tools(trainer: Any) -> bool:
    return bool(getattr(trainer, "tools", None) or getattr(trainer, "environment_factories", None))


def _logprobs(output: CompletionOutput) -> list[float]:
    return [entries[token].logprob for token, entries in zip(output.token_ids, output.logprobs or (), strict=True)]


rollout_func = make_rollout_func()
