"""The members of `SamplerParams` that the device can apply. A request with any other goes to the host."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from samewise._native import LogprobsMode, SamplerParams

Ids = NDArray[np.int64]

_DEFAULTS = SamplerParams().members()
# The runner reads the heads, and only rules of the host's read the source.
_IGNORED = ("alignment_heads", "source")
# Beyond these, one request would cost a whole block much memory.
_MOST_TOP_LOGPROBS, _LONGEST_NGRAM = 256, 32


@dataclass(frozen=True)
class DeviceParams:
    prompt: Ids
    logit_bias: list[tuple[int, float]]
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    no_repeat_ngram_size: int
    bad_words_ids: Ids
    """Each is one token."""
    min_tokens: int
    max_tokens: int
    all_stop_token_ids: Ids
    forced_bos: Ids
    forced_eos: Ids
    suppress_tokens: Ids
    begin_suppress_tokens: Ids
    allowed_token_ids: Ids
    do_sample: bool
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    min_tokens_to_keep: int
    renormalize_logits: bool
    is_beam_search: bool
    num_candidates: int
    computes_logprobs: bool
    logprobs: int
    logprobs_mode: LogprobsMode

    @classmethod
    def of(cls, params: SamplerParams, vocab_size: int) -> Self | None:
        """None if it needs the host's sampler, which also refuses a token outside the vocabulary."""
        members, own = params.members(), {field.name: field.type for field in fields(cls)}
        if (
            any(value != _DEFAULTS[name] for name, value in members.items() if name not in (*own, *_IGNORED))
            or any(len(word) != 1 for word in members["bad_words_ids"])
            or members["logprobs"] > _MOST_TOP_LOGPROBS
            or members["no_repeat_ngram_size"] > _LONGEST_NGRAM
        ):
            return None
        values: dict[str, Any] = {name: members[name] for name in own}
        lists = {name: np.array(values[name], np.int64).ravel() for name, kind in own.items() if kind is Ids}
        named = np.concatenate([*lists.values(), [token for token, _ in values["logit_bias"]]])
        values |= lists
        return cls(**values) if ((named >= 0) & (named < vocab_size)).all() else None

    @cached_property
    def distinct_prompt(self) -> Ids:
        return np.unique(self.prompt)
