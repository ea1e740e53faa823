"""Every decoding field, declared once. The keywords, the CLI's flags and docs/settings.md all come from here."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from samewise.errors import InputError, brief, suggestion
from samewise.settings.kinds import Biases, Flag, Integer, Kind, Many, Number, OneOf, Structure, Text, TokenId


@dataclass(frozen=True)
class Field:
    name: str
    kind: Kind
    default: Any
    help: str
    aliases: tuple[str, ...] = ()
    needs: Literal["sampling", "beams", None] = None
    """It has no effect without this."""
    also_off: tuple[Any, ...] = ()

    def is_on(self, value: Any) -> bool:
        return value not in (self.default, None, [], {}, *self.also_off)


_IDS = Many(TokenId(), "a token id or a list of them")
_TEXTS = Many(Text(1024), "a text of 1 to 1024 characters, or a list of at most 1024 of them", most=1024)
_PENALTY = Number(1e-6, 1e6)
_MASS, _CUTOFF = Number(0, 1, above_low=True), Number(0, 1, below_high=True)
_LOGPROBS_MODES = OneOf("raw_logprobs", "temperature_logprobs", "processed_logprobs")

# fmt: off
GROUPS: dict[str, list[Field]] = {
    "Length": [
        Field("max_tokens", Integer(0), 30, "The most tokens to generate. 0 only scores the prompt.",
              ("max_new_tokens", "max_completion_tokens")),
        Field("min_tokens", Integer(0), 0, "Mask EOS and stop_token_ids until there are this many.",
              ("min_new_tokens",)),
        Field("max_length", Integer(1), None, "Like max_tokens, but counts the prompt (or the decoder's start) too."),
        Field("min_length", Integer(0), None, "Like min_tokens, counted like max_length.", also_off=(0,)),
        Field("truncate_prompt_tokens", Integer(-1), None, "Cut the prompt to this many tokens; -1 cuts it to fit.",
              ("truncate",)),
        Field("truncation_side", OneOf("left", "right"), None, "Which end to cut. Unset: the tokenizer's choice."),
    ],
    "Search": [
        Field("do_sample", Flag(), False, "Draw each token at random instead of taking the best."),
        Field("n", Integer(1, 4096), 1, "How many sequences to return.", ("num_return_sequences",)),
        Field("best_of", Integer(1, 4096), None, "Draw this many; return the n with the best mean logprob."),
        Field("num_beams", Integer(1, 256), 1, "Above 1: beam search, or beam sampling.", ("beam_width",)),
        Field("use_beam_search", Flag(), False, "Short for no sampling, with best_of, else n, beams."),
        Field("length_penalty", Number(-16, 16), 1.0, "A beam's score is its sum over its length to this power.",
              needs="beams"),
        Field("early_stopping", OneOf(False, True, "never"), False,
              "With enough finished beams, stop: at once (true), when a better one is unlikely (false), "
              "or when it is impossible (never).", needs="beams"),
    ],
    "Sampling": [
        Field("temperature", Number(0, 1e6), 1.0, "Divides the logits. 0 turns sampling off.", needs="sampling"),
        Field("seed", Integer(-(1 << 63), (1 << 64) - 1), None, "Fixes the draws. Unset or -1: one is drawn.",
              needs="sampling", also_off=(-1,)),
        Field("top_k", Integer(-1, 1 << 63), 0, "Keep the k likeliest tokens. 0 and -1 are off.",
              needs="sampling", also_off=(-1,)),
        Field("top_p", _MASS, 1.0, "Keep the likeliest tokens up to this mass.", needs="sampling"),
        Field("min_p", Number(0, 1), 0.0, "Drop tokens below this share of the top probability.", needs="sampling"),
        Field("typical_p", _MASS, 1.0, "Keep the tokens nearest the entropy, up to this mass.", needs="sampling"),
        Field("epsilon_cutoff", _CUTOFF, 0.0, "Drop tokens below this probability.", needs="sampling"),
        Field("eta_cutoff", _CUTOFF, 0.0, "Like epsilon_cutoff, but lower when the entropy is high.", needs="sampling"),
    ],
    "Rules": [
        Field("logit_bias", Biases(), None, "Added to these tokens' scores."),
        Field("repetition_penalty", _PENALTY, 1.0, "Above 1: lowers tokens of the output or a decoder's prompt."),
        Field("encoder_repetition_penalty", _PENALTY, 1.0, "Above 1: raises tokens of the source or prompt."),
        Field("presence_penalty", Number(-2, 2), 0.0, "Taken once from tokens of the output."),
        Field("frequency_penalty", Number(-2, 2), 0.0, "Taken from tokens of the output, once for each use."),
        Field("no_repeat_ngram_size", Integer(0), 0, "Ban n-grams of the output or a decoder's prompt."),
        Field("encoder_no_repeat_ngram_size", Integer(0), 0, "Ban n-grams of the source or prompt."),
        Field("bad_words", _TEXTS, None, "Ban each text, with and without a leading space."),
        Field("bad_words_ids", Many(Many(TokenId(), "", most=256, least=1), "a list of lists of 1 to 256 token ids",
                                    most=1 << 16), None, "Ban each sequence of tokens."),
        Field("suppress_tokens", _IDS, None, "Ban these tokens."),
        Field("begin_suppress_tokens", _IDS, None, "Ban these tokens at the first free position."),
        Field("allowed_token_ids", Many(TokenId(), "a list of at least one token id", least=1), None,
              "Ban all other tokens."),
        Field("structured_outputs", Structure(), None, "Hold the text to a JSON schema, regex, choice or grammar."),
        Field("renormalize_logits", Flag(), False, "Turn the scores into logprobs again after all the rules."),
    ],
    "Stopping": [
        Field("stop", _TEXTS, None, "End at any of these texts.", ("stop_sequences", "stop_strings")),
        Field("stop_token_ids", _IDS, None, "End at any of these tokens, as well as at EOS."),
        Field("ignore_eos", Flag(), False, "Treat every EOS as an ordinary token.", ("ignore_eos_token",)),
    ],
    "Output": [
        Field("include_stop_str_in_output", Flag(), False, "Keep the stop string or stop token in the text."),
        Field("skip_special_tokens", Flag(), True, "Leave special tokens out of the text."),
        Field("detokenize", Flag(), True, "Produce text as well as ids."),
        Field("logprobs", Integer(-1), None, "Give each token's logprob, and this many of the likeliest; -1 is all."),
        Field("prompt_logprobs", Integer(-1), None, "The same for the prompt (or the decoder's prompt)."),
        Field("logprobs_mode", _LOGPROBS_MODES, "raw_logprobs",
              "Of the model's logits, of those over the temperature, or of the scores after every rule."),
    ],
    "Languages": [
        Field("src_lang", Text(32), None, "The source's code, for mBART, M2M100 and NLLB. Unset: the tokenizer's."),
        Field("tgt_lang", Text(32), None, "The code to translate into, for those and for Marian with several targets."),
    ],
    "Token ids": [
        Field("eos_token_id", _IDS, None, "The tokens that end an output."),
        Field("bos_token_id", TokenId(), None, "Starts the decoder if decoder_start_token_id is unset."),
        Field("pad_token_id", TokenId(), None, "Has no effect: nothing is padded."),
        Field("decoder_start_token_id", TokenId(), None, "An encoder-decoder's first input."),
        Field("forced_bos_token_id", TokenId(), None, "The token that must follow a history of one token."),
        Field("forced_eos_token_id", _IDS, None, "The token that must come last at the length limit."),
    ],
    "Layers": [
        Field("generation_config", OneOf("auto", "none", spellings={"vllm": "none"}), "auto",
              "none skips the override and model layers. It is the default of a SamplingParams."),
    ],
}
# fmt: on

FIELDS = {field.name: field for group in GROUPS.values() for field in group}
BY_ANY_NAME = {name: field for field in FIELDS.values() for name in (field.name, *field.aliases)}
TOKEN_FIELDS = frozenset(field.name for field in GROUPS["Token ids"])
FILTERS = tuple(field.name for field in GROUPS["Sampling"] if field.name not in ("temperature", "seed"))

# Keys that change transformers' tokens and not ours, with the values at which they do nothing.
UNIMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "penalty_alpha": (0,),
    "num_beam_groups": (1,),
    "diversity_penalty": (0,),
    "guidance_scale": (1,),
    "remove_invalid_values": (False,),
    "token_healing": (False,),
    **dict.fromkeys(("top_h", "max_time", "dola_layers", "exponential_decay_length_penalty"), ()),
    **dict.fromkeys(("sequence_bias", "constraints", "force_words_ids", "watermarking_config"), ([], {})),
}
# Names that other engines take: the values that change nothing, and what to do instead of any other.
FOREIGN: dict[str, tuple[tuple[Any, ...], str]] = {
    "logits_processor": (([],), "Use logit_bias, bad_words, allowed_token_ids or structured_outputs."),
    "logits_processors": (([],), "Use logit_bias, bad_words, allowed_token_ids or structured_outputs."),
    "prefix_allowed_tokens_fn": ((), "Use allowed_token_ids or structured_outputs."),
    "stopping_criteria": (([],), "Use stop or stop_token_ids."),
    "streamer": ((), "Use LLM.stream."),
    "output_kind": ((), "Use LLM.stream for pieces."),
    "guided_decoding": ((), "Use structured_outputs."),
    "extra_args": (({},), "Leave it out."),
    "lora_request": ((), "Give the adapter as the option `adapter`."),
    "tokenization_kwargs": (({},), "Use truncate_prompt_tokens, or pass token ids."),
    "spaces_between_special_tokens": ((True,), "Leave it out."),
    "truncation": ((False,), "Use truncate_prompt_tokens=-1."),
    **{name: (neutral, "Leave it out.") for name, neutral in UNIMPLEMENTED.items()},
    "use_cache": ((True, False), "Leave it out."),
}


def read_values(given: Mapping[Any, Any]) -> dict[str, Any]:
    """Checks the values, and files them under their standard names. None is unset."""
    values: dict[str, Any] = {}
    spelt: dict[str, str] = {}
    for name, raw in given.items():
        if name not in BY_ANY_NAME:
            _check_foreign(name, raw)
        elif raw is not None:
            field = BY_ANY_NAME[name]
            value = field.kind.parse(name, raw)
            if values.setdefault(field.name, value) != value:
                raise InputError(
                    f"{spelt[field.name]}={brief(values[field.name])} and {name}={brief(value)} "
                    "are two names for one setting. Give only one."
                )
            spelt[field.name] = name
    if values.get("truncate_prompt_tokens") == 0:
        raise InputError("truncate_prompt_tokens is 0, but must be at least 1, or -1 to fit the model.")
    return values


def _check_foreign(name: Any, value: Any) -> None:
    if name not in FOREIGN:
        raise InputError(f"There is no setting {brief(name)}.{suggestion(str(name), BY_ANY_NAME)}")
    harmless, advice = FOREIGN[name]
    if value is not None and value not in harmless:
        raise InputError(f"samewise does not support {name}. {advice}")


def token_ids_in(name: str, value: Any) -> Iterator[int]:
    """The token ids that a field's value names."""
    kind = FIELDS[name].kind
    while isinstance(kind, Many):
        kind = kind.item
    if isinstance(kind, TokenId | Biases) and value is not None:
        for item in [value] if isinstance(value, int) else value:
            yield from [item] if isinstance(item, int) else item


def in_words(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={brief(value)}" for name, value in values.items())
