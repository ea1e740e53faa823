"""What to say of a finished sequence that may not be the text that was asked for."""

from collections.abc import Iterator

from samewise.decoding.sequence import Sequence
from samewise.errors import Notice
from samewise.settings.fields import FIELDS
from samewise.settings.resolve import ResolvedParams

_BANS = (
    *("min_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("bad_words", "bad_words_ids", "logit_bias"),
)


def notices_of_ending(params: ResolvedParams, sequence: Sequence) -> Iterator[Notice]:
    if sequence.constraint and sequence.lifted_bans:
        bans = " or ".join(params.cite(name) for name in _BANS if FIELDS[name].is_on(params.settings[name].value))
        yield Notice("not_applied", f"{bans} gave way, since {sequence.constraint.subject} allowed no other token.")
    if reason := _why_incomplete(params, sequence):
        yield Notice("incomplete", reason)


def _why_incomplete(params: ResolvedParams, sequence: Sequence) -> str | None:
    if isinstance(sequence.stop_reason, str) and len(sequence.token_ids) <= params.min_tokens:
        return (
            "A stop string ended the text before min_tokens: "
            "as in transformers, a minimum masks only EOS and stop_token_ids."
        )
    if sequence.constraint and sequence.finish_reason == "length":
        return f"The length limit ended the text, so it may not match {sequence.constraint.subject}. Raise max_tokens."
    if sequence.constraint and sequence.stop_reason is not None:
        return f"A stop string or token ended the text, so it may not match {sequence.constraint.subject}."
    if sequence.finish_reason == "length" and params.settings["max_tokens"].source != "request":
        layer = params.layer_of("max_tokens", "max_length")
        name = "max_tokens" if "max_tokens" in layer.values else "max_length"
        if (limit := layer.values[name]) is None:
            return "The text is cut off at the end of the context. A shorter prompt leaves it more room."
        return f"The text is cut off by {name}={limit} from {layer.origin}. Give max_tokens for a longer one."
    return None
