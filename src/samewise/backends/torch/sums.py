"""Sums in a fixed order. On a GPU, the order of PyTorch's own depends on the tensor's other sizes."""

from torch import Tensor
from torch.nn import functional


def tree_sum(x: Tensor, dim: int = -1) -> Tensor:
    x = x.movedim(dim, -1)
    x = functional.pad(x, (0, (1 << (x.shape[-1] - 1).bit_length()) - x.shape[-1]))
    while (half := x.shape[-1] // 2) > 0:
        x = x[..., :half] + x[..., half:]
    return x[..., 0]
