"""Copies between the host and a device, which do not wait for the work that the device has queued."""

from collections.abc import Callable, Mapping
from itertools import count

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

Send = Callable[[object], Tensor]
"""Puts integers on the device."""


def upload(values: object, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    return _pinned(values, device, dtype).to(device, non_blocking=True)


class InputBuffers:
    """Memory that stays. Steps whose inputs have the same shapes find them at the same addresses."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[tuple[int, int], Tensor] = {}
        """By the input's number within its step, and its size's power of two."""

    def new_step(self) -> Send:
        numbers = count()

        def send(values: object) -> Tensor:
            source = _pinned(values, self._device, np.int64)
            key = next(numbers), (source.numel() - 1).bit_length()
            if key not in self._buffers:
                self._buffers[key] = torch.empty(1 << key[1], dtype=torch.int64, device=self._device)
            return self._buffers[key][: source.numel()].view(source.shape).copy_(source, non_blocking=True)

        return send


class Download:
    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self._copies = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
        self._arrival = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait(self) -> dict[str, Tensor]:
        """For these copies, and not for a later step."""
        if self._arrival:
            self._arrival.synchronize()
        return self._copies


def _pinned(values: object, device: torch.device, dtype: DTypeLike) -> Tensor:
    """A copy from ordinary memory would wait. PyTorch reuses pinned memory only after its copy has ended."""
    tensor = torch.from_numpy(np.array(values, dtype, order="C"))
    return tensor.pin_memory() if device.type == "cuda" else tensor
