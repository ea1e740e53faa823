"""One call of `generate`. transformers works out what it means, as it always does, and samewise decodes it."""

import copy
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import GenerationMixin
from transformers.modeling_outputs import BaseModelOutput

from samewise.errors import GenerationError, InputError
from samewise.integrations.transformers import obstacles
from samewise.integrations.transformers.batch import PaddedBatch
from samewise.integrations.transformers.in_engine import decode_in_engine, engine_settings, lacking_in_engine
from samewise.integrations.transformers.live_model import LiveModel
from samewise.integrations.transformers.lockstep import decode_in_lockstep
from samewise.integrations.transformers.obstacles import ObstacleError, refuse_first

_DIVERSE_BEAMS = "transformers-community/group-beam-search"


def generate(live: LiveModel, arguments: dict[str, Any]) -> Any:
    """Raises ObstacleError."""
    if arguments.get("custom_generate") == _DIVERSE_BEAMS:
        del arguments["custom_generate"]
    live.check()
    refuse_first(obstacles.in_arguments(arguments))
    model, sources = copy.copy(live.model), None
    if model.config.is_encoder_decoder:
        sources = arguments.get("input_ids") if arguments.get("inputs") is None else arguments["inputs"]
        if not isinstance(sources, torch.Tensor) or sources.dim() != 2 or sources.is_floating_point():
            raise ObstacleError("the call has no rows of input_ids")
        # With these, transformers runs no encoder.
        arguments["encoder_outputs"] = BaseModelOutput(torch.empty(len(sources), 0, 0))
    # It gives neither of these to a custom loop, and then misses the tokenizer itself.
    streamer, tokenizer = arguments.pop("streamer", None), arguments.pop("tokenizer", None)
    model._get_stopping_criteria = lambda **given: live.model._get_stopping_criteria(**given | {"tokenizer": tokenizer})
    if allowed_after := arguments.get("prefix_allowed_tokens_fn"):
        arguments["prefix_allowed_tokens_fn"] = lambda batch_id, ids: _as_index(allowed_after(batch_id, ids))
    callbacks = {name for name in ("logits_processor", "stopping_criteria") if arguments.get(name)}
    arguments["custom_generate"] = partial(_decode, live, sources, streamer, callbacks)
    return GenerationMixin.generate(model, **arguments)


def _as_index(tokens: Any) -> Any:
    """NumPy reads a list ten times as fast as PyTorch."""
    return torch.from_numpy(np.array(tokens)) if isinstance(tokens, list) else tokens


def _decode(
    live: LiveModel,
    sources: torch.Tensor | None,
    streamer: Any,
    callbacks: set[str],
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    """From `model` on, the arguments are those of a custom loop. The two lists have transformers' own entries too."""
    config = generation_config
    refuse_first(obstacles.in_prepared_call(config, model_kwargs, streamer))
    llm = live.engine()
    batch = PaddedBatch.of(input_ids, sources, model_kwargs, config, shifts=llm._spec.dims.has_fixed_positions)
    if batch.is_padded and 0 < llm._spec.dims.rope_switch < config.max_length:
        raise ObstacleError("a padded batch may outgrow longrope's short factors, which then changes all its rows")
    has_groups = config.num_beams > 1 and (config.num_beam_groups or 1) > 1
    lacking = "callbacks" if callbacks else "a streamer" if streamer is not None else None
    lacking = lacking or lacking_in_engine(config, [*logits_processor, *stopping_criteria])
    if has_groups and lacking:
        raise ObstacleError(f"it has no diverse beams with {lacking}")
    seeds = torch.randint(1 << 62, (len(batch.prompts),)).tolist() if config.do_sample else None
    try:
        if has_groups:
            return decode_in_engine(llm, batch, config, engine_settings(llm, batch, config), seeds)
        if not lacking and not _reads_padding(batch, config, has_encoder=sources is not None):
            # Where the engine refuses a value or runs out of tokens, transformers has an answer of its own.
            with suppress(InputError, GenerationError):
                return decode_in_engine(llm, batch, config, engine_settings(llm, batch, config), seeds)
    except InputError as error:
        raise ObstacleError(f"it refuses the call: {error.reason or error}") from None
    rules = logits_processor, stopping_criteria
    return decode_in_lockstep(llm, model, batch, config, *rules, streamer, seeds, "logits_processor" in callbacks)


def _reads_padding(batch: PaddedBatch, config: Any, *, has_encoder: bool) -> bool:
    """Whether one of transformers' rules would take the pad tokens for text."""
    rules = [config.encoder_repetition_penalty not in (None, 1), config.encoder_no_repeat_ngram_size]
    if not has_encoder:
        rules += [config.no_repeat_ngram_size, config.bad_words_ids, config.sequence_bias]
        rules += [config.forced_bos_token_id is not None]
    return batch.is_padded and any(rules)
