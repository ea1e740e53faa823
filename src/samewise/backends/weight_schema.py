"""The names and shapes of a model's tensors, and the checks of a checkpoint or an update against them."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from samewise.backends.runner import LoraTargets
from samewise.checkpoint import Checkpoint
from samewise.checkpoint.names import OTHER_SENSES, expert_parts, short_name
from samewise.checkpoint.tensors import TensorReader, open_tensors
from samewise.errors import InputError, LoadError, brief, some, suggestion
from samewise.models.ops import BlockKeys, DeltaSpec, ExpertsSpec, LinearSpec, Model, Ops, RelativeBias, TensorSpec

_log = logging.getLogger("samewise")

Arrays = Mapping[str, NDArray[Any]]

_FLOATS = ("float32", "bfloat16", "float16")
_MOST_NAMED = 40


@dataclass
class WeightSchema:
    prefix: str
    """What a name may or may not start with."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Of the tensors that the runner holds."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Tied names, and the tensor that each stands for."""
    buffers: set[str] = field(default_factory=set)
    """Held, but not trained, so a whole set of weights may lack them."""
    unused: set[str] = field(default_factory=set)
    """A checkpoint may have these, and they change nothing."""

    def validate(self, given: Arrays, *, whole: bool) -> Arrays:
        """The arrays under the names that the runner holds them by."""
        validated: dict[str, NDArray[Any]] = {}
        spelt: dict[str, str] = {}
        for name, array in self._unstacked(given):
            short = short_name(name, self.prefix)
            if (held := self.aliases.get(short, short)) not in self.shapes:
                if short in self.unused or short.startswith(OTHER_SENSES):
                    continue
                known = [start + each for each in (*self.shapes, *self.aliases) for start in ("", self.prefix)]
                raise InputError(
                    f"The model has no tensor {brief(name)}.{suggestion(name, known)} "
                    "Use transformers' names, without a wrapper's prefix, and merge any adapter."
                )
            if array.shape != self.shapes[held]:
                raise InputError(f"{name} has the shape {list(array.shape)}, but must have {list(self.shapes[held])}.")
            if array.dtype.name not in _FLOATS:
                raise InputError(f"{name} does not hold floats. Give unquantized weights.")
            if held in validated and not _are_equal(validated[held], array):
                raise InputError(f"{spelt[held]} and {name} are tied in this model, but their values differ. Give one.")
            validated[held], spelt[held] = array, name
        if not validated:
            raise InputError("The update has no weights of this model. Give (name, tensor) pairs, or a folder.")
        if whole and (missing := sorted(self.shapes.keys() - validated.keys() - self.buffers)):
            raise InputError(
                "Sleep at level 2 discarded the weights, so the update must have all of them. "
                f"It lacks {some(missing)}."
            )
        return validated

    def _unstacked(self, given: Arrays) -> Iterator[tuple[str, NDArray[Any]]]:
        for name, array in given.items():
            parts = [] if short_name(name, self.prefix) in self.shapes else list(expert_parts(name, array.shape))
            yield from [(part, array[place]) for part, place in parts] or [(name, array)]


def _are_equal(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return first.__array_interface__ == second.__array_interface__ or np.array_equal(first, second, equal_nan=True)


class _TensorLister:
    """`samewise.models.ops.Ops` that computes nothing. Each entry lists the names of which one must be stored."""

    def __init__(self) -> None:
        self.wanted: list[Sequence[str]] = []
        self.layers: list[LinearSpec] = []
        self.embeddings: set[LinearSpec] = set()
        self.without_lora: set[LinearSpec] = set()

    def embed(self, table: LinearSpec, **_: Any) -> None:
        self.embeddings.add(table)
        self._note(table)

    def add_positions(self, x: None, table: LinearSpec, **_: Any) -> None:
        self.without_lora.add(table)
        self._note(table)

    def rms_norm(self, x: None, name: str | None, *_: Any, **__: Any) -> None:
        self.wanted += [[f"{name}.weight"]] * bool(name)

    def layer_norm(self, x: None, name: str, *_: Any) -> None:
        self.wanted += [[f"{name}.weight"], [f"{name}.bias"]]

    def project(self, x: None, *layers: LinearSpec) -> list[None]:
        return list(map(self._note, layers))

    def experts(self, x: None, router_logits: None, experts: ExpertsSpec) -> None:
        layers = [layer for expert in range(experts.count) for layer in experts.layers(expert)]
        self.without_lora.update(layers)
        self._note(*layers)

    def split(self, x: None, widths: Sequence[int], **_: Any) -> list[None]:
        return [None] * len(widths)

    def __getattr__(self, _: str) -> Any:
        """Any other operation names its tensors only through specs."""
        return self._note

    def _note(self, *arguments: Any, **keywords: Any) -> Any:
        for each in (*arguments, *keywords.values()):
            if isinstance(each, DeltaSpec | BlockKeys):
                self._note(*vars(each).values())
            elif isinstance(each, TensorSpec):
                self.wanted.append([each.name])
            elif isinstance(each, RelativeBias):
                self.wanted.append([f"{each.name}.weight"])
            elif isinstance(each, LinearSpec) and not each.formula:
                self.wanted.append([f"{name}.weight" for name in (each.name, *each.tied)])
                self.wanted += [[f"{each.name}.bias"]] * each.bias
                self.layers.append(each)


def _list_tensors(model: Model) -> _TensorLister:
    lister = _TensorLister()
    ops = cast(Ops[None], lister)
    if model.dims.has_encoder:
        model.encode(ops)
    model.logits(ops, model.decode(ops))
    return lister


def list_layers(model: Model) -> list[LinearSpec]:
    """Of those that are tied, only the first."""
    layers, names = [], set[str]()
    for layer in _list_tensors(model).layers:
        if names.isdisjoint((layer.name, *layer.tied)):
            layers.append(layer)
        names.update((layer.name, *layer.tied))
    return layers


def list_lora_targets(model: Model) -> LoraTargets:
    lister = _list_tensors(model)
    shapes = {
        layer.name: (layer.inputs, layer.outputs) if layer in lister.embeddings else (layer.outputs, layer.inputs)
        for layer in lister.layers
        if layer not in lister.without_lora
    }
    return LoraTargets(model.tensor_prefix, model.embedding_ties, shapes)


@contextmanager
def open_checked(checkpoint: Checkpoint, model: Model, *, mapped: bool = False) -> Iterator[TensorReader]:
    adapter = checkpoint.open_adapter(model.tensor_prefix, model.embedding_ties)
    with closing(open_tensors(checkpoint.files, model.tensor_prefix, adapter, mapped=mapped, unstacks=True)) as tensors:
        check_complete(checkpoint.files.name, model, tensors)
        if checkpoint.quantized_format == "GGUF":
            _check_all_used(checkpoint.files.name, model, tensors)
        yield tensors


def _check_all_used(name: str, model: Model, tensors: TensorReader) -> None:
    """In a GGUF file, it is a tensor's presence that switches it on."""
    used = {each for names in _list_tensors(model).wanted for each in names}
    if unused := sorted(set(tensors) - used - set(tensors.adapter.replacements if tensors.adapter else ())):
        raise LoadError(
            f"{name} has {some(unused)}, for which samewise's {type(model).__name__} has no place. "
            "Use the transformers checkpoint."
        )


def check_complete(name: str, model: Model, tensors: TensorReader) -> None:
    lister = _list_tensors(model)
    if any(each.endswith(".qweight") for each in tensors):
        raise LoadError(
            f"{name} has quantized layers, but its config.json has no quantization_config. Copy quantize_config.json "
            'into that key, with "quant_method": "gptq" or "awq".'
        )
    if missing := dict.fromkeys(names[0] for names in lister.wanted if not any(each in tensors for each in names)):
        raise LoadError(
            f"{name} lacks the tensor{'s' * (len(missing) > 1)} {some(missing, _MOST_NAMED)}, which its "
            f"{tensors.config_source} calls for. Save the whole generating model, with its own config."
        )
    check_adapter_fits(name, {names[0] for names in lister.wanted}, tensors)


def check_adapter_fits(name: str, used: Collection[str], tensors: TensorReader) -> None:
    """`used` are the tensors that the model's layers read."""
    if not (adapter := tensors.adapter):
        return
    # An added bias goes with a change of its layer's weight.
    unused = {key: patch for key, patch in adapter.patches.items() if key not in used and not patch.bias}
    if strays := sorted(key for key in unused if key not in tensors and key not in adapter.ties):
        raise LoadError(
            f"The adapter {adapter.name} changes {some(strays)}, which {name} does not have. "
            "Use the model that it was trained on."
        )
    idle = [key for key, patch in unused.items() if key in adapter.ties and (patch.whole or patch.low_rank)]
    if idle and not adapter.ensures_tying:
        _log.warning(
            "The adapter %s changes %s, which has no effect here or in PEFT, since the model never calls that module.",
            *(adapter.name, some(idle)),
        )
