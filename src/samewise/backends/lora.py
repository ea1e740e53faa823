"""Reads an adapter that stays apart from the model's weights, so that each request may have its own."""

from collections.abc import Collection
from contextlib import closing

import numpy as np

from samewise.backends.runner import LoraTargets, LoraWeights, LowRankPair
from samewise.checkpoint import ModelFiles
from samewise.checkpoint.adapter import Adapter
from samewise.checkpoint.patch import Patch
from samewise.checkpoint.tensors import open_tensors
from samewise.errors import LoadError, some

_MERGE_AT_LOAD = "Give it to an engine of its own, as the option `adapter`."


def read_lora(files: ModelFiles, base: ModelFiles, targets: LoraTargets) -> LoraWeights:
    adapter = Adapter(files, targets.prefix, targets.ties, None)
    with closing(adapter.store):
        for name, patch in adapter.patches.items():
            if feature := _beyond_low_rank(patch):
                raise LoadError(
                    f"The adapter {adapter.name} has {feature} for {name}, "
                    f"but a request's adapter can only be plain LoRA. {_MERGE_AT_LOAD}"
                )
        _check_layers_exist(adapter, base, targets.shapes)
        _check_base_unchanged(adapter, base, targets.prefix)
        weights = {}
        for name, (outputs, inputs) in targets.shapes.items():
            if change := adapter.patches.get(f"{name}.weight", Patch()).low_rank:
                down, up = change.matrices(outputs, inputs)
                weights[name] = LowRankPair(down, up * np.float32(change.scale))
    if not weights:
        raise LoadError(f"The adapter {adapter.name} changes no layer that {base.name} runs. Check its target_modules.")
    return weights


def _beyond_low_rank(patch: Patch) -> str | None:
    features = {
        "modules_to_save": patch.whole,
        "trainable tokens": patch.rows,
        "lora_bias": patch.bias,
        "DoRA": patch.low_rank and patch.low_rank.magnitude,
        "target_parameters": patch.low_rank and patch.low_rank.target == "parameter",
    }
    return next((name for name, is_used in features.items() if is_used), None)


def _check_layers_exist(adapter: Adapter, base: ModelFiles, layers: Collection[str]) -> None:
    """A tied table that the model never calls, such as T5's `shared`, has no effect in PEFT either."""
    changed = (name.removesuffix(".weight") for name in adapter.patches if name not in adapter.ties)
    if strays := sorted(name for name in changed if name not in layers):
        raise LoadError(
            f"The adapter {adapter.name} changes {some(strays)}, which are no linear layers or token embeddings of "
            f"{base.name}. Use the model that it was trained on. If this is that model: {_MERGE_AT_LOAD}"
        )


def _check_base_unchanged(adapter: Adapter, base: ModelFiles, prefix: str) -> None:
    """PEFT saves the embeddings along with any adapter that targets them, though they were not trained."""
    if not adapter.replacements:
        return
    with closing(open_tensors(base, prefix, mapped=True)) as tensors:
        for name, stored in adapter.replacements.items():
            own = tensors.find([name, *adapter.ties] if name in adapter.ties else [name])
            is_alike = own in tensors and tensors.shape_of(own) == stored.shape
            if not (is_alike and np.array_equal(tensors.read(own, stored.shape), stored.read(stored.shape))):
                raise LoadError(
                    f"The adapter {adapter.name} brings its own {name}, but requests share the weights of "
                    f"{base.name}. {_MERGE_AT_LOAD}"
                )
