"""vLLM's `speculative_config`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from samewise.errors import InputError, brief
from samewise.settings.kinds import MAPPING, Kind, declare, integer, one_of, pop_options, text

_NGRAMS = ("ngram", "[ngram]", "ngram_gpu")

SPECULATIVE = Kind[dict[str, Any]](
    "other",
    'a mapping such as {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}',
    dict,
    prepare=lambda value: MAPPING.prepare(json.loads(value) if isinstance(value, str) else value),
)


@dataclass(frozen=True)
class SpeculativeConfig:
    model: str | None = declare(text(words="a hub id, a folder or a GGUF file"), None, "The draft model.")
    revision: str | None = declare(text(), None, "Its revision.")
    quantization: str = declare(one_of("int8", "int4", "none"), "int8", "How its weights are rounded.")
    method: str | None = declare(text(), None, "draft_model or ngram.")
    num_speculative_tokens: int = declare(integer(1), 15, "The most tokens in a draft.")

    @property
    def only_ngrams(self) -> bool:
        return self.method in _NGRAMS or self.model in _NGRAMS

    @property
    def draft_model(self) -> str | None:
        return self.model if self.method in (None, "draft_model") and not self.only_ngrams else None


def read_speculative(given: Mapping[str, Any] | None) -> tuple[SpeculativeConfig, list[str]]:
    """Also the entries that have no effect. None of them could change an output."""
    rest = dict(given or {})
    if rest.get("quantization") not in ("int8", "int4", "none", None):  # vLLM's own, such as fp8.
        idle = [f"quantization={brief(rest.pop('quantization'))}"]
    else:
        idle = []
    try:
        config = pop_options(SpeculativeConfig, rest)
    except InputError as error:
        raise InputError(f"In speculative_config, {error}") from None
    if config.method == "draft_model" and not config.model:
        raise InputError('speculative_config has the method draft_model, but no "model". Name one.')
    if config.method not in (None, "draft_model", *_NGRAMS):
        idle.append(f"method={brief(config.method)}")
    return config, [*idle, *(brief(name) for name, value in rest.items() if value is not None)]
