"""Which backend runs a model, and where."""

import importlib.util
from typing import NamedTuple

from samewise.errors import InputError, LoadError


class Backend(NamedTuple):
    name: str
    reason: str


def require_torch(feature: str) -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise LoadError(
            f'{feature} needs PyTorch and transformers. Install the torch extra: pip install "samewise[torch]"'
        )


def choose_backend(asked: str, device: str | None, obstacle: str | None) -> Backend:
    """`auto` takes a GPU only when `device` names one, since that path has not been checked on any."""
    off_cpu = device not in (None, "cpu")
    if asked == "cpu" and off_cpu:
        raise InputError(f"The cpu backend cannot run on {device}. Use the torch backend, or leave out `device`.")
    if asked != "auto":
        backend, feature = Backend(asked, "as asked"), f"The {asked} backend"
    elif obstacle:
        backend = Backend("transformers", f"since samewise has no kernels for {obstacle}")
        feature = f"T{obstacle[1:]} runs only on the transformers backend, which"
    elif off_cpu:
        backend, feature = Backend("torch", f"since the device is {device}"), f"The device {device}"
    else:
        return Backend("cpu", "the default")
    if backend.name != "cpu":
        require_torch(feature)
    return backend
