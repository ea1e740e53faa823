"""The keyed Gumbel noise of csrc/kernels/logits.h. The integers are the same, and the logarithms are the device's."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samewise.backends.torch_sampler.block import RequestBlock


def gumbel_noise(block: RequestBlock) -> Tensor:
    keys = _splitmix64(np.array([params.seed for params in block.params], np.uint64))
    for part in ([block.requests.noise_streams[index] for index in block.indices], block.num_generated):
        keys = _splitmix64(keys ^ np.array(part, np.uint64))
    low, high = (block.send(half.astype(np.uint32).view(np.int32)[:, None], np.int32) for half in (keys, keys >> 32))
    tokens = torch.arange(block.vocab_size, dtype=torch.int32, device=low.device)
    bits = _fmix32(_fmix32(tokens ^ low) + high)
    # Both come from the integer: a rare token wins only on a tiny uniform, which 1 - uniform would round away.
    uniform, complement = ((_shifted(each, 1).float() + 0.5) * 2.0**-31 for each in (bits, ~bits))
    return -(-torch.where(uniform < 0.25, (-uniform).log1p(), complement.log())).log()


def _splitmix64(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def _fmix32(x: Tensor) -> Tensor:
    """PyTorch has little arithmetic on unsigned integers, but signed ones wrap around to the same bits."""
    x = (x ^ _shifted(x, 16)) * (0x85EBCA6B - 2**32)
    x = (x ^ _shifted(x, 13)) * (0xC2B2AE35 - 2**32)
    return x ^ _shifted(x, 16)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """Right, as if it were unsigned."""
    return (x >> bits) & ((1 << (32 - bits)) - 1)
