"""Which backend runs a model, and the loading of its runner. Each backend is imported only when it is chosen."""

import importlib.util
from typing import NamedTuple

from samewise.backends.runner import Runner
from samewise.backends.weight_schema import open_checked
from samewise.checkpoint import Checkpoint
from samewise.errors import InputError, LoadError
from samewise.models.ops import Model, ModelDims
from samewise.models.registry import model_type_of, obstacle
from samewise.settings.options import EngineConfig, RunOptions


class Backend(NamedTuple):
    name: str
    reason: str


def require_torch(feature: str) -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise LoadError(
            f'{feature} needs PyTorch and transformers. Install the torch extra: pip install "samewise[torch]"'
        )


def choose_backend(options: EngineConfig, checkpoint: Checkpoint) -> Backend:
    """`auto` takes a GPU only when `device` names one, since that path has not been checked on any."""
    asked, device, off_cpu = options.backend, options.device, options.device not in (None, "cpu")
    if asked == "cpu" and off_cpu:
        raise InputError(f"The cpu backend cannot run on {device}. Use the torch backend, or leave out `device`.")
    is_speech = model_type_of(checkpoint.config) == "whisper"
    if is_speech and (
        lacking := "the transformers backend" if asked == "transformers" else obstacle(checkpoint.config)
    ):
        raise LoadError(f"Whisper runs on the cpu and torch backends alone, and so not with {lacking}.")
    if asked != "auto":
        backend, feature = Backend(asked, "as asked"), f"The {asked} backend"
    elif lacking := obstacle(checkpoint.config, options.max_model_len):
        backend = Backend("transformers", f"since samewise has no kernels for {lacking}")
        feature = f"T{lacking[1:]} runs only on the transformers backend, which"
    elif off_cpu:
        backend, feature = Backend("torch", f"since the device is {device}"), f"The device {device}"
    else:
        return Backend("cpu", "the default")
    if backend.name != "cpu":
        require_torch(feature)
    if options.quantization and backend.name != "cpu":
        raise InputError(
            f"Only the cpu backend has {options.quantization}, and this model runs on {backend.name}, "
            f"{backend.reason}. Leave out `quantization`."
        )
    return backend


def load_runner(
    backend: Backend,
    checkpoint: Checkpoint,
    model: Model | None,
    dims: ModelDims,
    options: RunOptions,
    drafts_for: Runner | None = None,
) -> Runner:
    """`model` is None on the transformers backend, which has its own code for it."""
    if model is None:
        from samewise.backends.transformers.runner import TransformersRunner

        return TransformersRunner(checkpoint, dims, options)
    if backend.name == "cpu":
        from samewise.backends.cpu.loading import load_cpu_runner

        return load_cpu_runner(checkpoint, model, options, drafts_for)
    from samewise.backends.torch.runner import TorchRunner

    with open_checked(checkpoint, model) as tensors:
        return TorchRunner(model, tensors, options)
