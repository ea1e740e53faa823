"""One short forward pass of a live model beside the engine's, which shows any change to its code that matters."""

from contextlib import closing
from typing import Any

import torch

from samewise.compare.layers import TOLERANCES
from samewise.decoding.request import Request
from samewise.frontend.lockstep import LockstepCall
from samewise.integrations.policy import stand_in
from samewise.integrations.transformers.batch import unpadded
from samewise.integrations.transformers.windows import next_token_request
from samewise.llm import LLM
from samewise.settings import SamplingParams

_LENGTH = 12


def computes_the_same(model: Any, llm: LLM) -> bool:
    info = llm.model_info
    length = min(_LENGTH, info.max_model_len - 1)
    # From the middle of the vocabulary, since special tokens lie at its ends.
    ids = [info.vocab_size * (length + place) // (4 * length) for place in range(length)]
    request, inputs = _of_sound(model, llm, ids) if llm._spec.dims.features else _of_text(llm, ids)
    with closing(LockstepCall(llm._engine, [request])) as call:
        ours = torch.from_numpy(call.logits_after([[]]))[0]
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        theirs = stand_in(model).eval().forward(**inputs, use_cache=False, return_dict=True).logits[0, -1].float()
    tolerance = TOLERANCES.get(str(model.dtype).removeprefix("torch."), TOLERANCES["float32"])
    # Logits that are not finite, as in float16, prove nothing.
    return not bool((ours - theirs).norm() > tolerance * theirs.norm())


def _of_text(llm: LLM, ids: list[int]) -> tuple[Request, dict[str, Any]]:
    """The same input, for the engine and for the model."""
    prompt: Any = unpadded(ids)
    inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
    if has_encoder := llm.model_info.is_encoder_decoder:
        prompt = {"encoder_prompt": prompt, "decoder_prompt": prompt}
        inputs |= {f"decoder_{name}": tensor for name, tensor in inputs.items()}
    params = SamplingParams(max_tokens=1, decoder_start_token_id=ids[0] if has_encoder else None)
    return llm._generate_requests([prompt], params, {})[0], inputs


def _of_sound(model: Any, llm: LLM, ids: list[int]) -> tuple[Request, dict[str, Any]]:
    shape = (1, llm._speech.spectrogram.bins, llm._speech.spectrogram.window_frames)
    features = torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(model.dtype)
    inputs = {"input_features": features, "decoder_input_ids": torch.tensor([ids])}
    return next_token_request(llm, features[0], ids), inputs
