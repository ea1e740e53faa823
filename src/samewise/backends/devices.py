"""PyTorch's devices, for the two backends that use it."""

import torch

from samewise.backends import machine
from samewise.errors import InputError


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
