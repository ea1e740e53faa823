"""Every decoding setting, declared once. The keywords, the CLI's flags and docs/settings.md all come from here."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from samewise.errors import InputError, brief
from samewise.settings import kinds
from samewise.settings.foreign import SHORTHANDS, check_foreign
from samewise.settings.kinds import FLAG, TOKEN_ID, declare, fields_of, integer, list_of, number, one_of, text
from samewise.settings.speech import PROMPT_IDS, SPEECH_FIELDS, split_temperatures

_IDS = list_of(TOKEN_ID, "a token id or a list of them")
_SOME_IDS = list_of(TOKEN_ID, "a list of at least one token id", least=1)
_TEXTS = list_of(text(1024), "a text of 1 to 1024 characters, or a list of at most 1024 of them", most=1024)
_FACTOR, _OFFSET = number(ge=1e-6, le=1e6), number(ge=-2, le=2)
_MASS, _CUTOFF = number(gt=0, le=1), number(ge=0, lt=1)
SEED = integer(-(1 << 63), (1 << 64) - 1)
LOGPROBS_MODE = one_of("raw_logprobs", "temperature_logprobs", "processed_logprobs")


# fmt: off
@dataclass(frozen=True, eq=False)
class _LengthSettings:
    max_tokens: int | None = declare(integer(0), 30, "The most tokens to generate. 0 only scores the prompt.",
        "max_new_tokens", "max_completion_tokens")
    min_tokens: int = declare(integer(0), 0, "Mask EOS and stop_token_ids until there are this many.", "min_new_tokens")
    max_length: int | None = declare(integer(1), None,
        "Like max_tokens, but counts the prompt (or the decoder's start) too.")
    min_length: int | None = declare(integer(0), None, "Like min_tokens, counted like max_length.", also_off=(0,))
    truncate_prompt_tokens: int | None = declare(integer(-1), None,
        "Cut the prompt to this many tokens; -1 cuts it to fit.", "truncate")
    truncation_side: str | None = declare(one_of("left", "right"), None,
        "Which end to cut. Unset: the tokenizer's choice.")


@dataclass(frozen=True, eq=False)
class _SearchSettings:
    do_sample: bool = declare(FLAG, False, "Draw each token at random instead of taking the best.")
    n: int = declare(integer(1, 4096), 1, "How many sequences to return.", "num_return_sequences")
    best_of: int | None = declare(integer(1, 4096), None, "Draw this many; return the n with the best mean logprob.")
    num_beams: int = declare(integer(1, 256), 1, "Above 1: beam search, or beam sampling.", "beam_width")
    use_beam_search: bool = declare(FLAG, False, "Short for no sampling, with best_of, else n, beams.")
    length_penalty: float = declare(number(ge=-16, le=16), 1.0,
        "A beam's score is its sum over its length to this power.", needs="beams")
    early_stopping: bool | Literal["never"] = declare(one_of(False, True, "never"), False,
        "With enough finished beams, stop: at once (true), when a better one is unlikely (false), "
        "or when it is impossible (never).", needs="beams")
    num_beam_groups: int = declare(integer(1, 256), 1, "Above 1: diverse beam search, in this many groups.",
        needs="beams")
    diversity_penalty: float = declare(number(ge=0, le=1e6), 0.0,
        "Taken from a token for each beam of an earlier group that has just chosen it.", needs="beams")


@dataclass(frozen=True, eq=False)
class _SamplingSettings:
    temperature: float = declare(number(ge=0, le=1e6), 1.0, "Divides the logits. 0 turns sampling off.",
        needs="sampling")
    seed: int | None = declare(SEED, None, "Fixes the draws. Unset or -1: one is drawn.",
        needs="sampling", also_off=(-1,))
    top_h: float | None = declare(_MASS, None,
        "Of the likeliest 100 tokens, keep the first ones up to this share of their entropy.", needs="sampling")
    top_k: int = declare(integer(-1, 1 << 63), 0, "Keep the k likeliest tokens. 0 and -1 are off.",
        needs="sampling", also_off=(-1,))
    top_p: float = declare(_MASS, 1.0, "Keep the likeliest tokens up to this mass.", needs="sampling")
    min_p: float = declare(number(ge=0, le=1), 0.0, "Drop tokens below this share of the top probability.",
        needs="sampling")
    typical_p: float = declare(_MASS, 1.0, "Keep the tokens nearest the entropy, up to this mass.", needs="sampling")
    epsilon_cutoff: float = declare(_CUTOFF, 0.0, "Drop tokens below this probability.", needs="sampling")
    eta_cutoff: float = declare(_CUTOFF, 0.0, "Like epsilon_cutoff, but lower when the entropy is high.",
        needs="sampling")


@dataclass(frozen=True, eq=False)
class _RuleSettings:
    logit_bias: dict[int, float] | None = declare(kinds.BIASES, None, "Added to these tokens' scores.")
    sequence_bias: list[list[Any]] | None = declare(kinds.SEQUENCE_BIASES, None,
        "Pairs of token ids and a bias, which is added to the last token's score after the others.")
    repetition_penalty: float = declare(_FACTOR, 1.0, "Above 1: lowers tokens of the output or a decoder's prompt.")
    encoder_repetition_penalty: float = declare(_FACTOR, 1.0, "Above 1: raises tokens of the source or prompt.")
    presence_penalty: float = declare(_OFFSET, 0.0, "Taken once from tokens of the output.")
    frequency_penalty: float = declare(_OFFSET, 0.0, "Taken from tokens of the output, once for each use.")
    no_repeat_ngram_size: int = declare(integer(0), 0, "Ban n-grams of the output or a decoder's prompt.")
    encoder_no_repeat_ngram_size: int = declare(integer(0), 0, "Ban n-grams of the source or prompt.")
    bad_words: list[str] | None = declare(_TEXTS, None, "Ban each text, with and without a leading space.")
    bad_words_ids: list[list[int]] | None = declare(kinds.ID_LISTS, None, "Ban each sequence of tokens.")
    exponential_decay_length_penalty: list[Any] | None = declare(kinds.DECAY, None,
        "A start and a factor. Past that many new tokens, EOS is raised by the factor at each one.")
    suppress_tokens: list[int] | None = declare(_IDS, None, "Ban these tokens.")
    begin_suppress_tokens: list[int] | None = declare(_IDS, None, "Ban these tokens at the first free position.")
    allowed_token_ids: list[int] | None = declare(_SOME_IDS, None, "Ban all other tokens.")
    structured_outputs: dict[str, Any] | None = declare(kinds.STRUCTURE, None,
        "Hold the text to a JSON schema, regex, choice or grammar.")
    renormalize_logits: bool = declare(FLAG, False, "Turn the scores into logprobs again after all the rules.")


@dataclass(frozen=True, eq=False)
class _StopSettings:
    stop: list[str] | None = declare(_TEXTS, None, "End at any of these texts.", "stop_sequences", "stop_strings")
    stop_token_ids: list[int] | None = declare(_IDS, None, "End at any of these tokens, as well as at EOS.")
    ignore_eos: bool = declare(FLAG, False, "Treat every EOS as an ordinary token.", "ignore_eos_token")


@dataclass(frozen=True, eq=False)
class _OutputSettings:
    include_stop_str_in_output: bool = declare(FLAG, False, "Keep the stop string or stop token in the text.")
    skip_special_tokens: bool = declare(FLAG, True, "Leave special tokens out of the text.")
    detokenize: bool = declare(FLAG, True, "Produce text as well as ids.")
    logprobs: int | None = declare(integer(-1), None,
        "Give each token's logprob, and this many of the likeliest; -1 is all.")
    prompt_logprobs: int | None = declare(integer(-1), None, "The same for the prompt (or the decoder's prompt).")
    logprobs_mode: str = declare(LOGPROBS_MODE, "raw_logprobs",
        "Of the model's logits, of those over the temperature, or of the scores after every rule.")


@dataclass(frozen=True, eq=False)
class _LanguageSettings:
    src_lang: str | None = declare(text(32), None,
        "The source's code, for mBART, M2M100 and NLLB. Unset: the tokenizer's.")
    tgt_lang: str | None = declare(text(32), None,
        "The code to translate into, for those and for Marian with several targets.")


@dataclass(frozen=True, eq=False)
class _TokenSettings:
    eos_token_id: list[int] | None = declare(_IDS, None, "The tokens that end an output.")
    bos_token_id: int | None = declare(TOKEN_ID, None, "Starts the decoder if decoder_start_token_id is unset.")
    pad_token_id: int | None = declare(TOKEN_ID, None, "Only for diverse beams, where a finished group repeats it.")
    decoder_start_token_id: int | None = declare(TOKEN_ID, None, "An encoder-decoder's first input.")
    forced_bos_token_id: int | None = declare(TOKEN_ID, None, "The token that must follow a history of one token.")
    forced_eos_token_id: list[int] | None = declare(_IDS, None, "The token that must come last at the length limit.")


@dataclass(frozen=True, eq=False)
class _LayerSettings:
    generation_config: str = declare(one_of("auto", "none", spellings={"vllm": "none"}), "auto",
        "none skips the override and model layers. It is the default of a SamplingParams.")


@dataclass(frozen=True, eq=False)
class GenerationSettings(_LengthSettings, _SearchSettings, _SamplingSettings, _RuleSettings, _StopSettings,
                         _OutputSettings, _LanguageSettings, _TokenSettings, _LayerSettings):
    """A value for every setting. The groups above are the headings of the docs and of --help."""
# fmt: on


GROUPS = {
    "Length": fields_of(_LengthSettings),
    "Search": fields_of(_SearchSettings),
    "Sampling": fields_of(_SamplingSettings),
    "Rules": fields_of(_RuleSettings),
    "Stopping": fields_of(_StopSettings),
    "Output": fields_of(_OutputSettings),
    "Languages": fields_of(_LanguageSettings),
    "Token ids": fields_of(_TokenSettings),
    "Layers": fields_of(_LayerSettings),
}
FIELDS = {field.name: field for group in GROUPS.values() for field in group}
BY_ANY_NAME = {name: field for field in FIELDS.values() for name in (field.name, *field.aliases)}
ALL_FIELDS = FIELDS | SPEECH_FIELDS
"""Only a model for speech has them all."""
ALL_BY_ANY_NAME = {name: field for field in ALL_FIELDS.values() for name in (field.name, *field.aliases)}
TOKEN_FIELDS = frozenset(field.name for field in GROUPS["Token ids"])
FILTERS = tuple(field.name for field in GROUPS["Sampling"] if field.name not in ("temperature", "seed"))


def read_values(given: Mapping[Any, Any], *, for_speech: bool = False) -> dict[str, Any]:
    """Checks the values, and files them under their standard names. None is unset."""
    known, given = (ALL_BY_ANY_NAME, split_temperatures(given)) if for_speech else (BY_ANY_NAME, given)
    values: dict[str, Any] = {}
    implied: dict[str, Any] = {}
    spelt: dict[str, str] = {}
    for name, raw in given.items():
        if name in SHORTHANDS:
            implied |= SHORTHANDS[name] if raw is not None and FLAG.parse(name, raw) else {}
        elif name not in known and name in ALL_BY_ANY_NAME:
            raise InputError(f"There is no setting {brief(name)} for a model that reads text. It is one of Whisper's.")
        elif name not in known:
            check_foreign(name, raw, known)
        elif raw is not None:
            field = known[name]
            value = field.kind.parse(name, raw)
            if values.setdefault(field.name, value) != value:
                raise InputError(
                    f"{spelt[field.name]}={brief(values[field.name])} and {name}={brief(value)} "
                    "are two names for one setting. Give only one."
                )
            spelt[field.name] = name
    if values.get("truncate_prompt_tokens") == 0:
        raise InputError("truncate_prompt_tokens is 0, but must be at least 1, or -1 to fit the model.")
    return implied | values


def token_ids_in(name: str, value: Any) -> Iterator[int]:
    """The token ids that a field's value names."""
    kind = ALL_FIELDS[name].kind
    if kind is kinds.SEQUENCE_BIASES:
        yield from (token for ids, _ in value or () for token in ids)
    elif kind in (TOKEN_ID, _IDS, _SOME_IDS, PROMPT_IDS, kinds.ID_LISTS, kinds.BIASES) and value is not None:
        for item in [value] if isinstance(value, int) else value:
            yield from [item] if isinstance(item, int) else item


def in_words(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={brief(value)}" for name, value in values.items())
