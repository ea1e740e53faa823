"""What the two backends on PyTorch share: its devices and their memory, and adapters."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from samewise.backends import machine
from samewise.backends.runner import LoraWeights
from samewise.errors import InputError
from samewise.settings.options import GPU_STEP_TOKENS, RunOptions

# Of gpu_memory_utilization's share, a step keeps the first for the sampler, and the second for each of its tokens.
_STEP_BYTES, _TOKEN_BYTES = 1 << 30, 1 << 18


class TorchLora:
    """A request's adapter: the down and up matrices of each layer, in float32."""

    def __init__(self, weights: LoraWeights, device: torch.device) -> None:
        self.layers = {
            name: (torch.tensor(down, device=device).contiguous(), torch.tensor(up, device=device).contiguous())
            for name, (down, up) in weights.items()
        }


def open_device(name: str, threads: int | None) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(
            f"device is {name}, but PyTorch {torch.__version__} sees {count} GPUs. "
            "Check the driver and the build, or use cpu."
        )
    if threads:
        torch.set_num_threads(threads)
    # Each thread has a current card of its own, and the engine's must use the caller's.
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else device


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    with torch.no_grad(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        yield


def allocated_bytes(device: torch.device) -> int:
    """By this process, on a GPU."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def count_pages(device: torch.device, options: RunOptions, page_bytes: int, weight_bytes: int) -> int:
    """Call it once the weights are loaded."""
    cache_bytes, share = options.kv_cache_memory_bytes, options.gpu_memory_utilization
    if device.type != "cuda":
        return machine.count_pages(cache_bytes, page_bytes, machine.usable_memory())
    return_free_memory(device)
    free, total = torch.cuda.mem_get_info(device)
    if cache_bytes or not share:
        return machine.count_pages(cache_bytes, page_bytes, free, share=0.5)
    step_bytes = _STEP_BYTES + _TOKEN_BYTES * max(options.max_num_batched_tokens, GPU_STEP_TOKENS)
    asked = f"gpu_memory_utilization={share} gives samewise {share * total / 1e9:.1f} GB of {device}"
    if (room := int(share * total) - weight_bytes) > free:
        raise InputError(f"{asked}, but only {(free + weight_bytes) / 1e9:.1f} GB were free. Lower it.")
    if room - step_bytes < page_bytes:
        needed = f"the weights take {weight_bytes / 1e9:.1f} GB and a step {step_bytes / 1e9:.1f} GB"
        raise InputError(f"{asked}, but {needed}, which leaves no cache. Raise it.")
    return machine.count_pages(room - step_bytes, page_bytes, free)


def return_free_memory(device: torch.device) -> None:
    if device.type == "cuda":
        with running_on(device):
            torch.cuda.empty_cache()
    machine.return_free_memory()
