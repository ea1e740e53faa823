"""Rollouts for TRL: `GRPOTrainer(..., rollout_func=rollout_func)`."""

import random
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from samewise.errors import InputError
from samewise.inputs import TokensPrompt
from samewise.integrations.policy import plain_weights, save_plain
from samewise.llm import LLM
from samewise.settings import SamplingParams
from samewise.settings.options import read_options

__all__ = ["make_rollout_func", "rollout_func"]

RolloutFunc = Callable[[Sequence[Any], Any], dict[str, Any]]

_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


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
        with TemporaryDirectory(prefix="samewise-") as folder:
            save_plain(trainer.model, trainer.processing_class, Path(folder))
            self.llm = LLM(folder, **options)
        self._step, self._calls = -1, Counter[bool]()

    def roll_out(self, prompts: Sequence[Any], trainer: Any) -> dict[str, Any]:
        # TRL has repeated each prompt already. A run of copies is one request, whose samples share its prefill.
        groups = [(ids, len(list(run))) for ids, run in groupby(_token_ids(prompt, trainer) for prompt in prompts)]
        seeds, settings = self._seeds(trainer), _settings(trainer)
        params = []
        for ids, count in groups:
            room = max(self.llm.model_info.max_model_len - len(ids), 1)
            length = min(settings["max_tokens"] or room, room)
            params.append(SamplingParams(**settings | {"max_tokens": length}, n=count, seed=seeds.getrandbits(53)))
        results = self.llm.generate([TokensPrompt(prompt_token_ids=ids) for ids, _ in groups], params, use_tqdm=False)
        outputs = [output for result in results for output in result.outputs]
        return {
            "prompt_ids": [list(ids) for ids, count in groups for _ in range(count)],
            "completion_ids": [output.token_ids for output in outputs],
            "logprobs": [
                [entries[token].logprob for token, entries in zip(output.token_ids, output.logprobs or (), strict=True)]
                for output in outputs
            ],
        }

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


def _token_ids(prompt: Any, trainer: Any) -> list[int]:
    """From the trainer's tokenizer and template, as its own generation would have them."""
    tokenizer = trainer.processing_class
    if isinstance(prompt, str):
        return list(tokenizer(text=prompt)["input_ids"])
    ids = tokenizer.apply_chat_template(
        prompt,
        tools=getattr(trainer, "tools", None) or None,
        chat_template=getattr(trainer, "chat_template", None),
        add_generation_prompt=True,
        return_dict=False,
        **getattr(trainer, "chat_template_kwargs", {}),
    )
    return list(ids)


rollout_func = make_rollout_func()
