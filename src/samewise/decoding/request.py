from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from samewise.plan import LogprobsMode, Rules
from samewise.settings import Setting
from samewise.settings.fields import FILTERS
from samewise.settings.resolve import wants_logprobs
from samewise.text import TextStream, Tokenizer, Transcript

if TYPE_CHECKING:
    from samewise.decoding.grammar import Grammar

# Below this, dividing could overflow, and the draw is the arg-max already.
_LOWEST_TEMPERATURE = 1e-10
_SAME_IN_RULES = (
    *("encoder_repetition_penalty", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_tokens", "max_tokens", "renormalize_logits"),
    *("suppress_tokens", "begin_suppress_tokens", "allowed_token_ids"),
)


@dataclass(frozen=True)
class Request:
    """One prompt and its settings, checked and settled."""

    tokenizer: Tokenizer
    vocabulary: int
    source: list[int] | None
    """An encoder's input."""
    prompt: list[int]
    """What the output continues: the prompt, or an encoder-decoder's start token and decoder prompt."""
    settings: Mapping[str, Setting]
    rows: int = 1
    continues_text: bool = False
    grammar: "Grammar | None" = None
    scores_from: int = 1
    """The first position that gets prompt logprobs."""

    def __getitem__(self, name: str) -> Any:
        return self.settings[name].value

    @cached_property
    def eos_tokens(self) -> frozenset[int]:
        return frozenset(() if self["ignore_eos"] else self["eos_token_id"] or ())

    @cached_property
    def ending_tokens(self) -> frozenset[int]:
        return self.eos_tokens.union(self["stop_token_ids"] or ())

    @cached_property
    def measures(self) -> bool:
        return wants_logprobs(self.settings)

    def transcript(self) -> Transcript:
        stream = TextStream(
            self.tokenizer,
            skip_special_tokens=self["skip_special_tokens"],
            continues_text=self.continues_text,
            # It could rewrite the text into one that the grammar forbids.
            cleans_up=self.grammar is None,
        )
        return Transcript(
            self.tokenizer, stream, self["stop"] or (), self.prompt, keeps_stop=self["include_stop_str_in_output"]
        )

    def rules(self, **search: object) -> Rules:
        sampling = {}
        if self["do_sample"]:
            sampling = {name: self[name] for name in FILTERS}
            sampling |= {
                "do_sample": True,
                "seed": self["seed"] % (1 << 64),
                "top_k": min(self["top_k"], self.vocabulary),
            }
        # transformers drops a bad word that is just an EOS.
        bad_words = [word for word in self["bad_words_ids"] or () if len(word) > 1 or word[0] not in self.eos_tokens]
        return Rules(
            prompt=self.prompt,
            source=self.prompt if self.source is None else self.source,
            logit_bias=list((self["logit_bias"] or {}).items()),
            bad_words_ids=[*bad_words, *self.tokenizer.word_ids(self["bad_words"] or ())],
            ending_tokens=sorted(self.ending_tokens),
            forced_bos=[] if self["forced_bos_token_id"] is None else [self["forced_bos_token_id"]],
            forced_eos=self["forced_eos_token_id"] or [],
            measures=self.measures,
            **{name: self[name] for name in _SAME_IN_RULES if self[name] is not None},
            **self._measuring("logprobs"),
            **sampling,
            **search,
        )

    def prompt_rules(self) -> Rules:
        return Rules(**self._measuring("prompt_logprobs"))

    def _measuring(self, count: str) -> dict[str, object]:
        return {
            "logprobs": {None: -1, -1: self.vocabulary}.get(self[count], self[count]),
            "logprobs_mode": LogprobsMode[self["logprobs_mode"]],
            "temperature": max(self["temperature"], _LOWEST_TEMPERATURE) if self["do_sample"] else 1.0,
        }
