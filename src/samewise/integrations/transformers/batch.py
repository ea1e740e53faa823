"""A call's inputs, once transformers has prepared them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

import torch

from samewise.integrations.transformers.obstacles import ObstacleError


@dataclass(frozen=True)
class PaddedBatch:
    input_ids: torch.Tensor
    """What the outputs continue: for each prompt, a row for each of its samples or beams."""
    width: int
    """How many rows that is."""
    prompts: list[Any]
    """Without their padding, as `LLM.generate` takes them."""
    is_padded: bool

    @classmethod
    def of(cls, input_ids: Any, sources: Any, model_kwargs: Mapping[str, Any], config: Any, *, shifts: bool) -> Self:
        """`shifts` says whether padding before a source changes what the encoder makes of it."""
        width = max(config.num_beams, config.num_return_sequences)
        rows = (input_ids[::width] if sources is None else sources).tolist()
        mask = model_kwargs.get("attention_mask")
        masks = [[1] * len(row) for row in rows] if mask is None else mask[::width].bool().int().tolist()
        if not len(rows) == len(masks) == len(input_ids[::width]) > 0:
            raise ObstacleError("the inputs do not have a row for each prompt")
        if obstacle := next(_bad_padding(rows, masks, has_encoder=sources is not None, shifts=shifts), None):
            raise ObstacleError(obstacle)
        prompts: list[Any] = [unpadded(list(compress(row, own))) for row, own in zip(rows, masks, strict=True)]
        if sources is not None:
            if (decoder_mask := model_kwargs.get("decoder_attention_mask")) is not None and not decoder_mask.all():
                raise ObstacleError("the decoder's prompts are padded")
            starts = input_ids[::width].tolist()
            if len({start[0] for start in starts}) > 1:
                raise ObstacleError("the decoder's prompts start with different tokens")
            pairs = zip(prompts, starts, strict=True)
            prompts = [{"encoder_prompt": source, "decoder_prompt": unpadded(start)} for source, start in pairs]
        return cls(input_ids, width, prompts, is_padded=not all(map(all, masks)))

    @property
    def prompt_length(self) -> int:
        return int(self.input_ids.shape[1])

    def framing(self, config: Any) -> dict[str, Any]:
        """The settings that say where an output starts and ends."""
        start = int(self.input_ids[0, 0]) if "encoder_prompt" in self.prompts[0] else None
        return {
            "decoder_start_token_id": start,
            "max_tokens": config.max_length - self.prompt_length,
            "detokenize": False,
        }


def unpadded(ids: list[int]) -> dict[str, list[int]]:
    """The mask keeps any pad token that is left from being taken off."""
    return {"prompt_token_ids": ids, "attention_mask": [1] * len(ids)}


def _bad_padding(rows: list[list[int]], masks: list[list[int]], *, has_encoder: bool, shifts: bool) -> Iterator[str]:
    """Padding with which transformers answers otherwise than for the prompt alone."""
    for row, mask in zip(rows, masks, strict=True):
        text = "".join(map(str, mask))
        if len(row) != len(mask) or "1" not in text or "0" in text.strip("0"):
            yield "the attention_mask hides more than the ends of a prompt"
        if not has_encoder and text.endswith("0"):
            yield "a prompt is padded on the right, so the model goes on from padding. Set padding_side='left'"
        if has_encoder and shifts and text.startswith("0"):
            yield "a source is padded on the left, which shifts its positions in this model. Set padding_side='right'"
