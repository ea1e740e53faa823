"""One prompt with its settings, checked and ready to run."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple, Self

from samewise._native import LogprobsMode, SamplerParams
from samewise.backends.runner import PackedLora, Source
from samewise.decoding.callbacks import Callbacks
from samewise.decoding.constraint import Constraint
from samewise.errors import Notice
from samewise.lora.request import LoRARequest
from samewise.settings.fields import FILTERS
from samewise.settings.resolve import ResolvedParams
from samewise.tokenization import Detokenizer, StopChecker, Tokenizer
from samewise.tokenization.replies.plan import ReplyPlan

# Below this, dividing could overflow, and the draw is the arg-max already.
_LOWEST_TEMPERATURE = 1e-10
# The sampler takes these as they are, under the same names.
_PASSED_ON = (
    *("encoder_repetition_penalty", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_tokens", "max_tokens", "renormalize_logits"),
    *("sequence_bias", "suppress_tokens", "begin_suppress_tokens", "allowed_token_ids"),
)


class TokenLists(NamedTuple):
    """The settings' lists as the sampler takes them. They can be long, so a call's prompts share them."""

    logit_bias: list[tuple[int, float]]
    bad_words_ids: list[list[int]]
    all_stop_token_ids: frozenset[int]

    @classmethod
    def of(cls, params: ResolvedParams, tokenizer: Tokenizer) -> Self:
        eos = frozenset(params.eos_tokens)
        # transformers drops a bad word that is just an EOS.
        bad_words = [word for word in params.bad_words_ids or () if len(word) > 1 or word[0] not in eos]
        return cls(
            list((params.logit_bias or {}).items()),
            [*bad_words, *tokenizer.word_ids(params.bad_words or ())],
            eos.union(params.stop_token_ids or ()),
        )


class TimestampRule(NamedTuple):
    """Whisper's. csrc/sampler/timestamps.cpp has the rules."""

    first_timestamp: int
    end_of_text: int
    max_initial_timestamp: int | None


@dataclass(frozen=True)
class LoadedLora:
    request: LoRARequest
    serial: int
    """No two readings of an adapter have the same, so it tells their pages apart in the prefix cache."""
    packed: PackedLora
    notices: tuple[Notice, ...]


@dataclass(frozen=True)
class Request:
    id: str
    text: str | None
    """The prompt, unless it came as ids."""
    source: Source | None
    prompt_ids: list[int]
    """What the output continues: the prompt, or an encoder-decoder's start token and decoder prompt."""
    params: ResolvedParams
    """With the lengths fitted to this prompt, and all the notices so far."""
    tokenizer: Tokenizer
    vocab_size: int
    continues_text: bool
    """Whether the output goes on from a plain text, and so keeps its first space."""
    constraint: Constraint | None
    token_lists: TokenLists
    prompt_logprobs_start: int
    """The first position that gets prompt logprobs."""
    priority: int = 0
    """Lower is sooner. It changes no output, so it is no setting."""
    lora: LoadedLora | None = None
    reply_plan: ReplyPlan | None = None
    """Only in a chat."""
    callbacks: Callbacks | None = None
    """With these, the engine only computes logits, and the search runs on the caller's thread."""
    timestamps: TimestampRule | None = None
    alignment_heads: Sequence[tuple[int, int]] = ()
    """Layers and heads whose cross-attention each sequence keeps."""

    @property
    def source_ids(self) -> list[int] | None:
        return self.source.tokens if self.source else None

    @property
    def max_tokens(self) -> int:
        assert self.params.max_tokens is not None  # `fit_lengths` has made a number of it.
        return self.params.max_tokens

    @property
    def all_stop_token_ids(self) -> frozenset[int]:
        return self.token_lists.all_stop_token_ids

    @property
    def hidden_tokens(self) -> list[int]:
        """Those that end an output and are not part of its text."""
        return [] if self.params.include_stop_str_in_output else self.params.stop_token_ids or []

    def new_stop_checker(self, shown: Set[int] = frozenset()) -> StopChecker:
        """`shown` are special tokens that its text keeps."""
        params = self.params
        detokenizer = Detokenizer(
            self.tokenizer,
            skip_special_tokens=params.skip_special_tokens,
            continues_text=self.continues_text,
            cleans_up=self.constraint is None,  # It could rewrite the text into one that the constraint forbids.
            shown=shown,
        )
        return StopChecker(
            detokenizer, params.stop or (), self.prompt_ids, keeps_stop=params.include_stop_str_in_output
        )

    def sampler_params(self, **search: object) -> SamplerParams:
        """For new tokens. `search` has the members that beam search or a draft sets."""
        params = self.params
        members = {name: value for name in _PASSED_ON if (value := getattr(params, name)) is not None}
        members |= {
            "prompt": self.prompt_ids,
            "source": self.prompt_ids if self.source_ids is None else self.source_ids,
            "logit_bias": self.token_lists.logit_bias,
            "bad_words_ids": self.token_lists.bad_words_ids,
            "all_stop_token_ids": sorted(self.all_stop_token_ids),
            "forced_bos": [] if params.forced_bos_token_id is None else [params.forced_bos_token_id],
            "forced_eos": params.forced_eos_token_id or [],
            "computes_logprobs": params.computes_logprobs,
            "alignment_heads": self.alignment_heads,
        }
        if self.timestamps:
            members |= {name: value for name, value in self.timestamps._asdict().items() if value is not None}
        if params.exponential_decay_length_penalty:
            members["decay_start"], members["decay_factor"] = params.exponential_decay_length_penalty
        if params.do_sample:
            assert params.seed is not None  # `with_seed` has drawn one.
            members |= {name: value for name in FILTERS if (value := getattr(params, name)) is not None}
            members |= {"do_sample": True, "seed": params.seed % (1 << 64), "top_k": min(params.top_k, self.vocab_size)}
        return SamplerParams(**self._logprob_members(params.logprobs), **members | search)

    def prompt_sampler_params(self) -> SamplerParams:
        """For scoring the prompt, to which no rule applies."""
        return SamplerParams(**self._logprob_members(self.params.prompt_logprobs))

    def _logprob_members(self, count: int | None) -> dict[str, object]:
        return {
            "logprobs": -1 if count is None else self.vocab_size if count == -1 else count,
            "logprobs_mode": LogprobsMode[self.params.logprobs_mode],
            "temperature": max(self.params.temperature, _LOWEST_TEMPERATURE) if self.params.do_sample else 1.0,
        }
