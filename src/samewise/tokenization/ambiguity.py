"""What would make a tokenizer's ids differ from one load or call to the next."""

import logging
from typing import Any

from samewise.errors import brief

_log = logging.getLogger("samewise")


def settle(pipeline: Any, name: str, level: int = logging.WARNING) -> dict[int, int]:
    """Takes the chance out of a pipeline of the `tokenizers` library. Returns the ids to replace in what it encodes."""
    if getattr(pipeline.model, "dropout", None):
        _log.log(level, "The tokenizer of %s drops merges at random, as for training. samewise turns that off.", name)
        pipeline.model.dropout = None
    if pipeline.normalizer is None:
        return {}
    # Of the added tokens that normalize to the same text, the library finds whichever a hash table puts first.
    added, by_text = pipeline.get_added_tokens_decoder(), dict[str, list[int]]()
    for number in sorted(added):
        if added[number].normalized:
            by_text.setdefault(pipeline.normalizer.normalize_str(added[number].content), []).append(number)
    rivals = {text: numbers for text, numbers in by_text.items() if len(numbers) > 1}
    for text, numbers in list(rivals.items())[:3]:
        _log.log(
            level,
            "The tokenizer of %s reads each of its added tokens %s as %s. transformers takes one by chance at each "
            "load, and samewise takes the first. To tell them apart, add each as AddedToken(text, normalized=False).",
            name,
            brief([added[number].content for number in numbers]),
            brief(text),
        )
    return {other: first for first, *others in rivals.values() for other in others}


def replace_ids(ids: list[int], replaced: dict[int, int]) -> list[int]:
    return [replaced.get(token, token) for token in ids] if replaced else ids
