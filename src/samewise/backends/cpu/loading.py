"""Loads a model for the cpu backend, if its weights fit in memory."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, cast

from samewise import _native
from samewise.backends import machine
from samewise.backends.cpu.runner import CpuRunner
from samewise.backends.runner import DraftModel, Runner
from samewise.backends.weight_loader import WeightLoader
from samewise.backends.weight_schema import list_layers, open_checked
from samewise.checkpoint import Checkpoint
from samewise.checkpoint.tensors import TensorReader
from samewise.errors import LoadError
from samewise.models.ops import LinearSpec, Model
from samewise.settings.options import RunOptions

_BYTES_PER_WEIGHT = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1, "int4": 4.5 / 8}
# For Python, the tokenizer, a step's workspace and the start of a cache.
_RESERVE = 300 * 10**6


class _WeightCount(NamedTuple):
    layers: int
    vocabulary: int
    """Of the embeddings and the output layer, which int4 keeps in int8."""

    def bytes_in(self, storage: str) -> float:
        each = _BYTES_PER_WEIGHT[storage]
        return self.layers * each + self.vocabulary * max(each, 1)

    def fits(self, storage: str, beside: int = 0) -> bool:
        return self.bytes_in(storage) + beside + _RESERVE <= machine.usable_memory()


def load_cpu_runner(checkpoint: Checkpoint, model: Model, options: RunOptions, drafts_for: Runner | None) -> CpuRunner:
    name, layers = checkpoint.files.name, list_layers(model)
    vocabulary = sum(layer.inputs * layer.outputs for layer in layers if layer.outputs == model.dims.vocab_size)
    count = _WeightCount(sum(layer.inputs * layer.outputs for layer in layers) - vocabulary, vocabulary)
    storage = options.quantization or options.dtype
    target = cast(CpuRunner | None, drafts_for)
    beside = target.weight_bytes if target else 0
    _check_fits(name, count, "bfloat16" if storage == "auto" else storage, beside)  # Before the weights download.
    with open_checked(checkpoint, model, mapped=True) as tensors:
        is_tight = storage == "auto" and not count.fits("float32", beside)
        if is_tight and _needs_float32(tensors, layers[len(layers) // 2]):
            _check_fits(name, count, "float32", beside)
        with _progress_bar(sum(count), options.use_tqdm_on_load) as advance:
            runner = CpuRunner(model, tensors, options, advance, target)
    if target:
        target.draft_model = DraftModel(runner, model.dims.vocab_size, model.dims.max_positions)
    return runner


def _needs_float32(tensors: TensorReader, layer: LinearSpec) -> bool:
    """One layer speaks for all."""
    [array] = WeightLoader(tensors, "auto").matrices([layer])
    device = _native.Device(machine.instruction_set(), 1)
    return array.dtype.name == "float32" and device.narrowest_storage(array) == _native.Storage.float32


@contextmanager
def _progress_bar(total: int, is_wanted: bool) -> Iterator[Callable[[int], object] | None]:
    """On a terminal, once loading has taken a second."""
    if not (is_wanted and sys.stderr and sys.stderr.isatty()):
        yield None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, desc="Loading", unit=" weights", unit_scale=True, delay=1, leave=False) as bar:
        yield bar.update


def _check_fits(name: str, count: _WeightCount, storage: str, beside: int) -> None:
    """`beside` is what the main model takes, if this is its draft model."""
    if count.fits(storage, beside):
        return
    choices = {"bfloat16": "dtype bfloat16", "int8": "quantization int8", "int4": "quantization int4"}
    fitting = [
        f"{option} ({_size(count.bytes_in(smaller))})" for smaller, option in choices.items() if count.fits(smaller)
    ]
    if beside:
        advice = f"The main model takes {_size(beside)} of that. Use a smaller draft model, or none."
    elif fitting:
        advice = f"It would fit with {' or '.join(fitting)}, which may change its answers."
    else:
        advice = f"Even in int4 they take {_size(count.bytes_in('int4'))}. Use a smaller model or more memory."
    raise LoadError(
        f"The weights of {name} take {_size(count.bytes_in(storage))}, samewise needs {_size(_RESERVE)} more, and "
        f"this process may use {_size(machine.usable_memory())} in all. {advice}"
    )


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
