"""Settles max_tokens and min_tokens for one prompt."""

from collections.abc import Iterator
from typing import NamedTuple

from samewise.errors import ContextLengthError, InputError, Notice
from samewise.settings.layers import Setting, Source
from samewise.settings.resolve import ResolvedParams


class UncountedLengthError(ContextLengthError):
    """Of a text that was refused by its start, so that it takes at least `requested` tokens."""


def requested_in_words(error: ContextLengthError) -> str:
    return f"at least {error.requested}" if isinstance(error, UncountedLengthError) else str(error.requested)


class LengthBudget(NamedTuple):
    """A bound on the prompt, or the decoder's prompt, together with the output."""

    tokens: int
    name: str
    fix: str
    is_context: bool = True


class _LengthLimit(NamedTuple):
    tokens: int | None
    source: Source
    words: str


def fit_lengths(params: ResolvedParams, prompt_length: int, budget: LengthBudget) -> ResolvedParams:
    changes = []
    for most in _lengths(params, "max", prompt_length):
        if most.tokens is None or most.tokens > 0 or most.words.startswith("max_tokens"):
            break
        problem = f"{most.words} counts the {prompt_length} tokens that come before the output, and leaves no room"
        if most.source == "request":
            raise InputError(f"{problem}. Raise it, or give max_tokens.")
        changes.append(f"{problem}, so it does not apply.")
    least = next(_lengths(params, "min", prompt_length))
    minimum, free = max(least.tokens or 0, 0), budget.tokens - prompt_length

    needs = [(length.tokens, length.words) for length in (most, least) if length.source == "request" and length.tokens]
    for tokens, words in [*needs, (0 if most.tokens == 0 else 1, "the output")]:
        if tokens > free:
            more = f" and {tokens} more for {words}" if tokens else ", with any target,"
            text = f"The prompt's {prompt_length} tokens{more} exceed {budget.name} of {budget.tokens}. {budget.fix}"
            if budget.is_context:
                raise ContextLengthError(text, budget.tokens, prompt_length + tokens)
            raise InputError(text)

    maximum, source = free if most.tokens is None else min(most.tokens, free), most.source
    if most.tokens is not None and maximum < most.tokens:
        changes.append(f"{most.words} shrank to {maximum} new tokens, to fit {budget.name} of {budget.tokens}.")
    if most.tokens is None and not budget.is_context:
        changes.append(
            f"The rest of the context shrank to {maximum} new tokens, to fit {budget.name} of {budget.tokens}."
        )
    if minimum > maximum and least.source == "request":
        if most.source == "request":
            raise InputError(f"{least.words} asks for more than {most.words} allows. Change one of them.")
        changes.append(f"{most.words} grew to {minimum} new tokens, to reach {least.words}.")
        maximum, source = minimum, "request"
    elif minimum > maximum:
        changes.append(f"{least.words} shrank to the maximum of {maximum} new tokens.")
        minimum = maximum
    min_tokens = Setting(minimum, least.source)
    if minimum and params.structured_outputs and least.source != "request":
        changes.append(f"{least.words} does not apply, since structured_outputs decides where the text may end.")
        min_tokens = Setting(0, params.settings["structured_outputs"].source)
    notices = [Notice("length_changed", change) for change in changes]
    return params.updated(*notices, max_tokens=Setting(maximum, source), min_tokens=min_tokens)


def _lengths(params: ResolvedParams, bound: str, prompt_length: int) -> Iterator[_LengthLimit]:
    """In new tokens, from each layer that sets one, highest first."""
    for layer in params.layers:
        for name, counted in ((f"{bound}_tokens", 0), (f"{bound}_length", prompt_length)):
            if name in layer.values:
                value = layer.values[name]
                tokens = None if value is None else value - counted
                yield _LengthLimit(tokens, layer.source, f"{name}={value} ({layer.source})")
                break


def longest_prompt(params: ResolvedParams, context: int) -> int:
    """The longest prompt of a decoder-only model that leaves room for the output."""
    layer = params.layer_of("max_tokens", "max_length")
    room = context - (params.min_tokens if params.settings["min_tokens"].source == "request" else 0)
    if params.max_length is not None and "max_tokens" not in layer.values:
        return min(params.max_length - 1, context - 1, room)
    output = 1 if params.max_tokens is None else params.max_tokens
    if params.max_tokens is not None and layer.source != "request":
        output = min(output, context // 2)  # An inherited length shrinks, and must not push out the whole prompt.
    return min(room, context - output)
