"""What this process may use of the machine."""

import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from samewise import _native
from samewise.errors import InputError, brief

IDLE_BYTES = 256 << 20
"""How much of a pool may stay filled only for the prefix cache."""
MEMORY_BOUND_TOKENS = {"avx512vnni": 6, "avx512": 6, "avx2vnni": 3, "avx2": 3}
"""How many rows a matmul takes while it waits for 16-bit weights anyway. Screening and speculation stay off on the
instruction sets that are missing here, where nobody has timed them."""
_ASSUMED_MEMORY = 8 << 30
MAX_PAGES = 1 << 24


def instruction_set() -> str:
    supported = _native.instruction_sets()
    chosen = os.environ.get("SAMEWISE_ISA") or supported[0]
    if chosen not in supported:
        raise InputError(f"SAMEWISE_ISA is {brief(chosen)}, but this processor runs only {', '.join(supported)}.")
    return chosen


def usable_cores(root: Path = Path("/")) -> int:
    """The smaller of the affinity and the container's quota, rounded down."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us") + _numbers(
            group / "cpu.cfs_period_us"
        )
        if len(quota) == 2 and min(quota) > 0:
            cores = min(cores, max(1, quota[0] // quota[1]))
    return cores


def usable_memory(root: Path = Path("/")) -> int:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else _ASSUMED_MEMORY
    for group in _control_groups(root, "memory"):
        memory = min([memory, *_numbers(group / "memory.max"), *_numbers(group / "memory.limit_in_bytes")])
    return memory


def available_memory(root: Path = Path("/")) -> int:
    """What this process could take on top of what it has. Where the system does not say, a quarter of all."""
    found = _fields(root / "proc/meminfo").get("MemAvailable:")
    available = usable_memory(root) // 4 if found is None else found * 1024
    for group in _control_groups(root, "memory"):
        stat = _fields(group / "memory.stat")  # The usage there would count cached files, which give way.
        held = stat.get("anon", stat.get("total_rss", 0)) + stat.get("shmem", stat.get("total_shmem", 0))
        for limit in (*_numbers(group / "memory.max"), *_numbers(group / "memory.limit_in_bytes")):
            available = min(available, limit - held)
    return available


def count_pages(cache_bytes: int | None, page_bytes: int, memory: int, share: float = 0.25) -> int:
    if cache_bytes is not None and not page_bytes <= cache_bytes <= memory:
        raise InputError(
            f"kv_cache_memory_bytes is {cache_bytes}, but must be from {page_bytes} "
            f"(a page of {_native.PAGE_TOKENS} tokens for this model) to {memory} (the device's memory)."
        )
    return max(1, min((cache_bytes or int(memory * share)) // page_bytes, MAX_PAGES))


def return_free_memory() -> None:
    """glibc keeps what has been freed, unless it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroups, v1 or v2, and their ancestors, whose limits bind it too."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """Empty if the file is missing or says "max"."""
    words = _read(path).split()
    return [int(word) for word in words] if all(word.lstrip("-").isdigit() for word in words) else []


def _fields(path: Path) -> dict[str, int]:
    """Of a file with a name and a number on each line."""
    return {name: int(number) for name, number, *_ in map(str.split, _read(path).splitlines())}


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
