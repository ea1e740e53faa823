"""The native CPU backend."""

from samewise.backends.cpu.runner import CpuRunner

__all__ = ["CpuRunner"]
