"""What the two backends on PyTorch share: its devices, and the way from its logits to the native sampler."""

from collections.abc import Callable

import torch

from samewise import _native
from samewise.backends import machine
from samewise.backends.runner import LoraWeights, SampleRequests
from samewise.errors import InputError

_BLOCK_ROWS = 256  # Bounds the memory of the logits.


class TorchLora:
    """A request's adapter: the down and up matrices of each layer, in float32."""

    def __init__(self, weights: LoraWeights, device: torch.device) -> None:
        self.layers = {
            name: (torch.tensor(down, device=device), torch.tensor(up, device=device))
            for name, (down, up) in weights.items()
        }


def low_rank_product(x: torch.Tensor, pair: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    down, up = pair
    return x @ down.T @ up.T


def low_rank_lookup(tokens: torch.Tensor, pair: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    down, up = pair
    return down.T[tokens] @ up.T


def open_device(name: str, threads: int | None) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(
            f"device is {name}, but PyTorch {torch.__version__} sees {count} GPUs. "
            "Check the driver and the build, or use cpu."
        )
    if threads:
        torch.set_num_threads(threads)
    return device


def count_pages(device: torch.device, cache_bytes: int | None, page_bytes: int) -> int:
    """Call it once the weights are loaded."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
        return machine.count_pages(cache_bytes, page_bytes, free, share=0.5)
    return machine.count_pages(cache_bytes, page_bytes, machine.usable_memory())


def return_free_memory() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    machine.return_free_memory()


class HostSampler:
    def __init__(self) -> None:
        # One thread, since PyTorch's own keep the other cores busy between its operations.
        self._device = _native.Device(machine.instruction_set(), 1)

    def sample(
        self, requests: SampleRequests, first: int, end: int, logits_of: Callable[[list[int]], torch.Tensor]
    ) -> list[_native.SampleResult]:
        """Answers the requests from `first` to `end`. `logits_of` gives the logits of some of the step's rows."""
        rows = requests.rows[first:end]
        distinct = list(dict.fromkeys(rows))
        results: list[_native.SampleResult] = []
        for start in range(0, len(distinct), _BLOCK_ROWS):
            place_of = {row: place for place, row in enumerate(distinct[start : start + _BLOCK_ROWS])}
            logits = logits_of(list(place_of)).float().contiguous().cpu().numpy()
            places = [place_of[row] for row in rows[len(results) :] if row in place_of]
            results += _native.sample(self._device, logits, requests, first + len(results), places)
        return results
