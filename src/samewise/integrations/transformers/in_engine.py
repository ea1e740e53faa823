"""The quick way: the engine runs the whole search, and its outputs are padded as transformers pads them."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from transformers import generation

from samewise.errors import GenerationError
from samewise.integrations.transformers.batch import PaddedBatch
from samewise.llm import LLM
from samewise.settings import SamplingParams
from samewise.settings.fields import FILTERS

# Those of transformers' logits processors and stopping criteria that are settings here.
_NATIVE = {
    *("SequenceBiasLogitsProcessor", "EncoderRepetitionPenaltyLogitsProcessor", "RepetitionPenaltyLogitsProcessor"),
    *("NoRepeatNGramLogitsProcessor", "EncoderNoRepeatNGramLogitsProcessor", "NoBadWordsLogitsProcessor"),
    *("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor", "ExponentialDecayLengthPenalty"),
    *("ForcedBOSTokenLogitsProcessor", "ForcedEOSTokenLogitsProcessor", "SuppressTokensLogitsProcessor"),
    *("SuppressTokensAtBeginLogitsProcessor", "TemperatureLogitsWarper", "TopHLogitsWarper", "TopKLogitsWarper"),
    *("TopPLogitsWarper", "MinPLogitsWarper", "TypicalLogitsWarper", "EpsilonLogitsWarper", "EtaLogitsWarper"),
    *("LogitNormalization", "MaxLengthCriteria", "EosTokenCriteria"),
}
_SAME_NAMES = (
    *("num_beams", "num_return_sequences", "length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty"),
    *("sequence_bias", "repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size", "bad_words_ids"),
    *("encoder_no_repeat_ngram_size", "exponential_decay_length_penalty", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id", "renormalize_logits"),
)


def lacking_in_engine(config: Any, rules: Iterable[object]) -> str | None:
    """What only transformers' own loop can apply or return."""
    if config.return_dict_in_generate and (config.output_scores or config.output_logits):
        return "output_scores or output_logits"
    if config.return_dict_in_generate and config.num_beams > 1 and (config.num_beam_groups or 1) == 1:
        return "beam_indices"
    return foreign_rule(rules)


def foreign_rule(rules: Iterable[object]) -> str | None:
    return next((name for rule in rules if (name := type(rule).__name__) not in _NATIVE), None)


def engine_settings(llm: LLM, batch: PaddedBatch, config: Any) -> dict[str, Any]:
    names = (*_SAME_NAMES, *(("temperature", *FILTERS) if config.do_sample else ()))
    settings: dict[str, Any] = {name: getattr(config, name, None) for name in names} | batch.framing(config)
    # An id that the model cannot write ends nothing.
    vocab_size, endings = llm.model_info.vocab_size, _as_list(config._eos_token_tensor)
    settings["eos_token_id"] = [token for token in endings if token < vocab_size]
    settings["pad_token_id"] = next((token for token in _as_list(config._pad_token_tensor) if token < vocab_size), None)
    settings["min_tokens"] = min(max((config.min_length or 0) - batch.prompt_length, 0), settings["max_tokens"])
    return settings | {"do_sample": bool(config.do_sample)}


def decode_in_engine(
    llm: LLM, batch: PaddedBatch, config: Any, settings: dict[str, Any], seeds: Sequence[int] | None
) -> Any:
    params = [SamplingParams(**settings, seed=seed) for seed in seeds] if seeds else SamplingParams(**settings)
    results = llm.generate(batch.prompts, params, use_tqdm=False)
    outputs = [output.token_ids for result in results for output in result.outputs]
    if len(outputs) < len(results) * config.num_return_sequences:
        raise GenerationError("The settings leave fewer sequences than num_return_sequences. Loosen the bans.")
    prompts = batch.input_ids[:: batch.width].repeat_interleave(config.num_return_sequences, 0)
    return as_output(llm, config, padded(prompts, outputs, config))


def padded(prompts: torch.Tensor, outputs: list[list[int]], config: Any) -> torch.Tensor:
    longest, padding = max(map(len, outputs)), filler(config)
    return torch.cat([prompts, torch.tensor([ids + [padding] * (longest - len(ids)) for ids in outputs])], 1)


def as_output(llm: LLM, config: Any, sequences: torch.Tensor, **more: Any) -> Any:
    if not config.return_dict_in_generate:
        return sequences
    kind = "EncoderDecoder" if llm.model_info.is_encoder_decoder else "DecoderOnly"
    return getattr(generation, f"Generate{'Beam' * (config.num_beams > 1)}{kind}Output")(sequences=sequences, **more)


def filler(config: Any) -> int:
    """transformers' plain beam search takes a pad token of 0 for none, and then fills with the EOS."""
    padding, endings = _as_list(config._pad_token_tensor), _as_list(config._eos_token_tensor)
    if padding == [0] and config.num_beams > 1 and (config.num_beam_groups or 1) == 1:
        padding = endings
    return next(iter(padding), 0)


def _as_list(ids: torch.Tensor | None) -> list[int]:
    return [] if ids is None else list(ids.reshape(-1).tolist())
