"""Loads a model for the cpu backend, if its weights fit in memory."""

import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Self, cast

from samewise import _native
from samewise.backends import machine
from samewise.backends.cpu.grouped import choose_packing
from samewise.backends.cpu.runner import CpuRunner
from samewise.backends.runner import DraftModel, Runner
from samewise.backends.weight_loader import WeightLoader
from samewise.backends.weight_schema import list_layers, open_checked
from samewise.checkpoint import Checkpoint
from samewise.checkpoint.tensors import TensorReader
from samewise.errors import LoadError
from samewise.models.ops import LinearSpec, Model
from samewise.settings.options import RunOptions

_log = logging.getLogger("samewise")

_BYTES_PER_WEIGHT = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1, "int4": 4.5 / 8}
# For Python, the tokenizer, a step's workspace and the start of a cache.
_RESERVE = 300 * 10**6


class _WeightCount(NamedTuple):
    layers: int
    vocabulary: int
    """Of the embeddings and the output layer, which int4 keeps in int8."""

    @classmethod
    def of(cls, model: Model, layers: Sequence[LinearSpec]) -> Self:
        vocab_size = model.dims.vocab_size
        vocabulary = sum(layer.inputs * layer.outputs for layer in layers if layer.outputs == vocab_size)
        return cls(sum(layer.inputs * layer.outputs for layer in layers) - vocabulary, vocabulary)

    def bytes_in(self, storage: str) -> float:
        each = _BYTES_PER_WEIGHT[storage]
        return self.layers * each + self.vocabulary * max(each, 1)


def load_cpu_runner(checkpoint: Checkpoint, model: Model, options: RunOptions, drafts_for: Runner | None) -> CpuRunner:
    layers, storage = list_layers(model), options.quantization or options.dtype
    count, target = _WeightCount.of(model, layers), cast(CpuRunner | None, drafts_for)
    beside = target.weight_bytes if target else 0
    check_fits = partial(_check_fits, checkpoint.files.name, count, beside)
    # Before the weights download. A GGUF file is here already.
    if scheme := checkpoint.scheme:
        check_fits(count.bytes_in("int4" if scheme.bits < 8 or storage == "int4" else "int8"))
    elif not checkpoint.quantized_format:
        check_fits(count.bytes_in("bfloat16" if storage == "auto" else storage))
    with open_checked(checkpoint, model, mapped=True) as tensors:
        if checkpoint.quantized_format:
            check_fits(_quantized_bytes(checkpoint.files.name, model, tensors, options))
        elif storage == "auto" and not _fits(wide := count.bytes_in("float32"), beside):  # noqa: SIM102
            if _needs_float32(tensors, layers[len(layers) // 2]):
                check_fits(wide)
        with _progress_bar(sum(count), options.use_tqdm_on_load) as advance:
            runner = CpuRunner(model, tensors, options, advance, target)
    if target:
        target.draft_model = DraftModel(runner, model.dims.vocab_size, model.dims.max_positions)
    return runner


def _quantized_bytes(name: str, model: Model, tensors: TensorReader, options: RunOptions) -> float:
    """About what a quantized checkpoint takes. It says so if layers cannot stay packed."""
    loader, storage = WeightLoader(tensors, options.dtype), options.quantization or options.dtype
    total, expanded = 0.0, defaultdict[str, list[LinearSpec]](list)
    for layer in list_layers(model):
        tensor, kind = loader.quantized(layer), loader.stored_kind(layer)
        if tensor and choose_packing(tensor, options.dtype, options.quantization, is_table=False):
            total += tensor.stored_bytes
        elif kind:
            expanded[f"in {kind}, which has no kernel" if tensor else f"in {kind} that the adapter changes"] += [layer]
        else:
            total += _WeightCount.of(model, [layer]).bytes_in("bfloat16" if storage == "auto" else storage)
    for reason, layers in expanded.items():
        count = _WeightCount.of(model, layers)
        total += (size := count.bytes_in("float32" if storage == "auto" else storage))
        if storage in ("auto", "float32"):
            _log.warning(
                "%s has %d layers %s. Expanded to float32, they take up to %s, and each step reads all of that. "
                "With quantization int8 they take %s, which may change the answers.%s",
                *(name, len(layers), reason, _size(size), _size(count.bytes_in("int8"))),
                " As a request's adapter (lora_request, --lora-modules), it leaves them packed."
                * ("adapter" in reason),
            )
    return total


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


def _fits(size: float, beside: int = 0) -> bool:
    return size + beside + _RESERVE <= machine.usable_memory()


def _check_fits(name: str, count: _WeightCount, beside: int, size: float) -> None:
    """`beside` is what the main model takes, if this is its draft model."""
    if _fits(size, beside):
        return
    choices = {"bfloat16": "dtype bfloat16", "int8": "quantization int8", "int4": "quantization int4"}
    fitting = [
        f"{option} ({_size(smaller)})"
        for storage, option in choices.items()
        if _fits(smaller := count.bytes_in(storage))
    ]
    if beside:
        advice = f"The main model takes {_size(beside)} of that. Use a smaller draft model, or none."
    elif fitting:
        advice = f"It would fit with {' or '.join(fitting)}, which may change its answers."
    else:
        advice = f"Even in int4 they take {_size(count.bytes_in('int4'))}. Use a smaller model or more memory."
    raise LoadError(
        f"The weights of {name} take {_size(size)}, samewise needs {_size(_RESERVE)} more, and "
        f"this process may use {_size(machine.usable_memory())} in all. {advice}"
    )


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
