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
    endings = {tokenizer.eos_token_id}.union(
        *(layer.values.get("eos_token_id", ()) for layer in spec.defaults.inherited)
    )
    # Scripts pad with the EOS where there is no pad token, and for a decoder alone often where there is one.
    suspects = {pad} if pad is not None and spec.dims.has_encoder else {pad, tokenizer.eos_token_id}
    before, after = tokenizer.frame
    left, right = run_of(suspects, ids), run_of(suspects, reversed(ids))
    left = max(left - max(run_of(suspects, before), has_start_token), 0)
    right = max(right - run_of(suspects, reversed(after)), 0)
    if left + right >= len(ids):
        return ids, []
    padding, rest = ids[:left] + ids[len(ids) - right :], ids[left : len(ids) - right]
    is_only_padding = pad not in {*endings, tokenizer.bos_token_id}
    # A trainer recomputes the logprobs from the very ids that it sent.
    if padding and set(padding) == {pad} and is_only_padding and not spec.options.rollout:
        text = f"The ids have no attention_mask, so {brief(tokenizer.pad_token)} at their ends is taken off as padding."
        return rest, [Notice("assumed", text)]
    if padding or (is_only_padding and pad in rest[has_start_token:]):
        token = brief(tokenizer.piece(padding[0]) if padding else tokenizer.pad_token)
        text = f"The ids have no attention_mask, so the model reads every {token} in them. Give one if that is padding."
        return ids, [Notice("assumed", text)]
    return ids, []


def run_of(values: Set[int | None], items: Iterable[Any]) -> int:
    """How many of the first items are among the values."""
    return sum(1 for _ in takewhile(values.__contains__, items))
