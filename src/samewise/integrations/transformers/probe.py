"""One short forward pass of a live model beside the engine's, which shows any change to its code that matters."""

from contextlib import closing
from typing import Any

import torch

from samewise.compare.layers import TOLERANCES
from samewise.frontend.lockstep import LockstepCall
from samewise.integrations.policy import stand_in
from samewise.integrations.transformers.batch import unpadded
from samewise.llm import LLM
from samewise.settings import SamplingParams

_LENGTH = 12


def computes_the_same(model: Any, llm: LLM) -> bool:
    info = llm.model_info
    length = min(_LENGTH, info.max_model_len - 1)
    # From the middle of the vocabulary, since special tokens lie at its ends.
    ids = [info.vocab_size * (length + place) // (4 * length) for place in range(length)]
    prompt: Any = unpadded(ids)
    inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, length, dtype=torch.long)}
    if info.is_encoder_decoder:
        prompt = {"encoder_prompt": prompt, "decoder_prompt": prompt}
        inputs |= {f"decoder_{name}": tensor for name, tensor in inputs.items()}
    params = SamplingParams(max_tokens=1, decoder_start_token_id=ids[0] if info.is_encoder_decoder else None)
    with closing(LockstepCall(llm._engine, llm._generate_requests([prompt], params, {}))) as call:
        ours = torch.from_numpy(call.logits_after([[]]))[0]
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        theirs = stand_in(model).eval().forward(**inputs, use_cache=False, return_dict=True).logits[0, -1].float()
    tolerance = TOLERANCES.get(str(model.dtype).removeprefix("torch."), TOLERANCES["float32"])
    # Logits that are not finite, as in float16, prove nothing.
    return not bool((ours - theirs).norm() > tolerance * theirs.norm())
