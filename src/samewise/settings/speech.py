"""The settings that only a model for speech has. They pass through the same layers as the others."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from samewise.errors import InputError
from samewise.settings.kinds import (
    FLAG,
    TOKEN_ID,
    Kind,
    declare,
    fields_of,
    integer,
    list_of,
    number,
    one_of,
    text,
    to_python,
)

_TEMPERATURES = list_of(number(ge=0, le=1e6), "a list of at most 16 numbers from 0 to 1e6", most=16)
# An empty one is none, and so can take the place of a lower layer's.
_PROMPT = Kind[str]("text", "a text of at most 16384 characters", str, {"max_length": 1 << 14}, str.strip)
PROMPT_IDS = list_of(TOKEN_ID, "a list of token ids", most=1 << 16)


# fmt: off
@dataclass(frozen=True, eq=False)
class SpeechSettings:
    language: str | None = declare(text(64), None,
        "What is spoken, as a code or an English name. Unset: it is detected in the first 30 seconds.")
    task: str | None = declare(one_of("transcribe", "translate"), None, "translate writes English.")
    return_timestamps: bool | Literal["word"] = declare(one_of(False, True, "word", spellings={"segment": True}), False,
        "Cut the text into timed segments; word also times each word. Past 30 seconds it is always on.")
    return_token_timestamps: bool = declare(FLAG, False, "Time each token and word, with or without timed segments.")
    prompt: str | None = declare(_PROMPT, None,
        "A text that the speech seems to follow, for its names and its style.", "initial_prompt")
    prompt_ids: list[int] | None = declare(PROMPT_IDS, None, "The same, as transformers' get_prompt_ids gives it.")
    condition_on_prev_tokens: bool = declare(FLAG, False,
        "Give each window the text before it.", "condition_on_previous_text")
    prompt_condition_type: str = declare(one_of("first-segment", "all-segments"), "first-segment",
        "With that, whether the earlier text pushes the prompt out, or the prompt stays in front.")
    fallback_temperatures: list[float] | None = declare(_TEMPERATURES, None,
        "A window that fails a threshold is tried again at each. A list given as temperature sets its rest here.")
    compression_ratio_threshold: float | None = declare(number(ge=0, le=1e6), None,
        "A window fails if zlib shrinks its token ids by more than this, as it does a loop. Usually 1.35.")
    logprob_threshold: float | None = declare(number(ge=-1e6, le=1e6), None,
        "A window fails if its mean logprob is below this. Usually -1.", "log_prob_threshold")
    no_speech_threshold: float | None = declare(number(ge=0, le=1), None,
        "A window below logprob_threshold is left out if silence is likelier than this. Usually 0.6.")
    max_initial_timestamp_index: int | None = declare(integer(0), None,
        "The latest start of a window's first segment, in steps of 0.02 seconds.")

    @property
    def times_tokens(self) -> bool:
        return self.return_token_timestamps or self.return_timestamps == "word"

    @property
    def falls_back(self) -> bool:
        has_threshold = self.compression_ratio_threshold is not None or self.logprob_threshold is not None
        return bool(self.fallback_temperatures) and has_threshold

    def why_unused_in_speech(self, name: str) -> str | None:
        skips_silence = self.no_speech_threshold is not None and self.logprob_threshold is not None
        if name == "fallback_temperatures" and not self.falls_back:
            return "without compression_ratio_threshold or logprob_threshold no window fails"
        is_for_fallback = name == "compression_ratio_threshold" or (name == "logprob_threshold" and not skips_silence)
        if is_for_fallback and not self.fallback_temperatures:
            return "there are no fallback_temperatures"
        if name == "no_speech_threshold" and not skips_silence:
            return "it needs logprob_threshold"
        if name == "prompt_condition_type" and not self.condition_on_prev_tokens:
            return "condition_on_prev_tokens is off"
        return None
# fmt: on


SPEECH_FIELDS = {field.name: field for field in fields_of(SpeechSettings)}

USUAL_FOR_SPEECH = frozenset(("suppress_tokens", "begin_suppress_tokens", "max_initial_timestamp_index", "max_length"))
"""What every Whisper's file sets. Nobody should be advised to skip that."""
REFUSED_FOR_SPEECH = {
    **dict.fromkeys(("n", "use_beam_search"), "A recording gets one transcript. Use num_beams or best_of."),
    **dict.fromkeys(("src_lang", "tgt_lang"), 'Give language, and task="translate" for English.'),
    **dict.fromkeys(("truncate_prompt_tokens", "truncation_side"), "Shorten the prompt yourself."),
    **dict.fromkeys(("encoder_repetition_penalty", "encoder_no_repeat_ngram_size"), "A recording has no tokens."),
    **dict.fromkeys(("stop", "stop_token_ids", "include_stop_str_in_output"), "Close a stream to end it early."),
    **dict.fromkeys(("prompt_logprobs", "logprobs_mode", "detokenize"), "Leave it out."),
}
"""The other settings that a transcript has no use for, and what to do instead."""


def split_temperatures(given: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """transformers takes the first temperature and the fallbacks as one list."""
    if not isinstance(temperatures := to_python(given.get("temperature")), list | tuple) or not temperatures:
        return given
    if given.get("fallback_temperatures") is not None:
        raise InputError("temperature is a list, and so sets fallback_temperatures too. Give only one of them.")
    return {**given, "temperature": temperatures[0], "fallback_temperatures": list(temperatures[1:])}
