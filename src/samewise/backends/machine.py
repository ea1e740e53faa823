"""What this process may use of the machine."""

import os
from collections.abc import Iterator
from pathlib import Path

from samewise import _native
from samewise.errors import InputError, brief

_ASSUMED_MEMORY = 8 << 30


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


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
