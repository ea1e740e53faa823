"""Takes the padding off token ids. The reference answer is that of each prompt alone, so none may reach the model."""

from collections.abc import Iterable, Set
from itertools import compress, takewhile
from typing import Any

from samewise.errors import InputError, Notice, brief
from samewise.frontend.model_spec import ModelSpec
from samewise.settings.kinds import to_python

IGNORED_LABEL = -100  # What transformers' collators pad labels with.


def masked(spec: ModelSpec, ids: list[int], given: Any) -> list[int]:
    mask = to_python(given)
    if not isinstance(mask, list | tuple) or len(mask) != len(ids) or any(each not in (0, 1) for each in mask):
        raise InputError(f"attention_mask is {brief(given)}, but must have a 0 or a 1 for each of the {len(ids)} ids.")
    start, kept = run_of({0}, mask), list(compress(ids, mask))
    # For a decoder alone, transformers counts only the unmasked tokens as positions, so there a gap closes up.
    if spec.dims.has_encoder and not all(mask[start : start + len(kept)]):
        raise InputError("attention_mask hides tokens in the middle, but may hide only the ends. Leave those ids out.")
    return kept


def unpadded(spec: ModelSpec, ids: list[int], *, has_start_token: bool = False) -> tuple[list[int], list[Notice]]:
    """For ids without a mask. As in transformers, a pad token counts as padding only if it has no other role."""
    tokenizer, pad = spec.tokenizer, spec.tokenizer.pad_token_id
    layers = [layer.values for layer in spec.defaults.inherited]
    endings = {tokenizer.eos_token_id}.union(*(values.get("eos_token_id", ()) for values in layers))
    is_only_padding = pad not in {*endings, tokenizer.bos_token_id}
    # Scripts pad with the EOS where there is no pad token, and for a decoder alone often where there is one.
    suspects = {pad} if pad is not None and spec.dims.has_encoder else {pad, tokenizer.eos_token_id}
    # T5 and Marian start their decoders with the pad token.
    starts = [values["decoder_start_token_id"] for values in layers if "decoder_start_token_id" in values]
    before, after = (starts[:1], []) if has_start_token else tokenizer.frame
    own = min(run_of(suspects, before), run_of(suspects, ids))
    left = run_of(suspects, ids) - own
    right = max(run_of(suspects, reversed(ids[left + own :])) - run_of(suspects, reversed(after)), 0)
    padding, rest = ids[:left] + ids[len(ids) - right :], ids[left : len(ids) - right]

    notices = []
    # A trainer recomputes the logprobs from the very ids that it sent.
    if rest and set(padding) == {pad} and is_only_padding and not spec.options.rollout:
        text = f"The ids have no attention_mask, so {brief(tokenizer.pad_token)} at their ends is taken off as padding."
        notices.append(Notice("assumed", text))
        ids, padding = rest, []
    # Of a token that has another role, one alone is a whole prompt: GPT-2 begins a text so.
    if (padding and (rest or is_only_padding)) or (is_only_padding and pad in rest[own:]):
        token = brief(tokenizer.piece(padding[0]) if padding else tokenizer.pad_token)
        where = "within them" if notices else "in them"
        text = f"The ids have no attention_mask, so the model reads every {token} {where}. Give one if that is padding."
        notices.append(Notice("assumed", text))
    return ids, notices


def run_of(values: Set[int | None], items: Iterable[Any]) -> int:
    """How many of the first items are among the values."""
    return sum(1 for _ in takewhile(values.__contains__, items))
