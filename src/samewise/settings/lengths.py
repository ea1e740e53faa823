"""Settles max_tokens and min_tokens for one prompt."""

from collections.abc import Iterator
from typing import NamedTuple

from samewise.errors import InputError
from samewise.settings.layers import Setting, Source
from samewise.settings.resolve import Resolution


class Room(NamedTuple):
    """A bound on the history: the prompt, or the decoder's prompt, together with the output."""

    tokens: int
    name: str
    fix: str
    is_context: bool = True


class _Length(NamedTuple):
    tokens: int | None
    source: Source
    words: str


def fit_lengths(resolution: Resolution, history: int, room: Room) -> tuple[dict[str, Setting], list[str]]:
    """`history` is the length before the first new token."""
    notices = []
    for most in _lengths(resolution, "max", history):
        if most.tokens is None or most.tokens > 0 or most.words.startswith("max_tokens"):
            break
        problem = f"{most.words} counts the {history} tokens that come before the output, and leaves no room"
        if most.source == "request":
            raise InputError(f"{problem}. Raise it, or give max_tokens.")
        notices.append(f"{problem}, so it does not apply.")
    least = next(_lengths(resolution, "min", history))
    minimum, free = max(least.tokens or 0, 0), room.tokens - history

    needs = [(length.tokens, length.words) for length in (most, least) if length.source == "request" and length.tokens]
    for tokens, words in [*needs, (0 if most.tokens == 0 else 1, "the output")]:
        if tokens > free:
            more = f" and {tokens} more for {words}" if tokens else ", with any target,"
            raise InputError(f"The prompt's {history} tokens{more} exceed {room.name} of {room.tokens}. {room.fix}")

    maximum, source = free if most.tokens is None else min(most.tokens, free), most.source
    if most.tokens is not None and maximum < most.tokens:
        notices.append(f"{most.words} shrank to {maximum} new tokens, to fit {room.name} of {room.tokens}.")
    if most.tokens is None and not room.is_context:
        notices.append(f"The rest of the context shrank to {maximum} new tokens, to fit {room.name} of {room.tokens}.")
    if minimum > maximum and least.source == "request":
        if most.source == "request":
            raise InputError(f"{least.words} asks for more than {most.words} allows. Change one of them.")
        notices.append(f"{most.words} grew to {minimum} new tokens, to reach {least.words}.")
        maximum, source = minimum, "request"
    elif minimum > maximum:
        notices.append(f"{least.words} shrank to the maximum of {maximum} new tokens.")
        minimum = maximum
    if minimum and resolution["structured_outputs"] and least.source != "request":
        notices.append(f"{least.words} does not apply, since structured_outputs decides where the text may end.")
        return {
            "max_tokens": Setting(maximum, source),
            "min_tokens": Setting(0, resolution.settings["structured_outputs"].source),
        }, notices
    return {"max_tokens": Setting(maximum, source), "min_tokens": Setting(minimum, least.source)}, notices


def _lengths(resolution: Resolution, bound: str, history: int) -> Iterator[_Length]:
    """In new tokens, from each layer that sets one, highest first."""
    for layer in resolution.layers:
        for name, counted in ((f"{bound}_tokens", 0), (f"{bound}_length", history)):
            if name in layer.values:
                value = layer.values[name]
                yield _Length(
                    None if value is None else value - counted, layer.source, f"{name}={value} ({layer.source})"
                )
                break
