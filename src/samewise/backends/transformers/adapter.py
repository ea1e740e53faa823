"""Merges an adapter into one of transformers' models, as it is merged for the other backends."""

import copy
from contextlib import closing
from typing import Any

import numpy as np
import torch

from samewise.backends.weight_schema import check_adapter_fits
from samewise.checkpoint import Checkpoint
from samewise.checkpoint.names import short_name
from samewise.checkpoint.stores import HeldTensors
from samewise.checkpoint.tensors import TensorReader


def merge_adapter(model: Any, checkpoint: Checkpoint) -> None:
    if not checkpoint.adapter_files:
        return
    prefix, ties = f"{model.base_model_prefix}.", embedding_ties(model)
    adapter = checkpoint.open_adapter(prefix, [short_name(name, prefix) for name in ties])
    assert adapter
    base = HeldTensors(model.state_dict())
    resize_vocabulary(model, checkpoint)
    for name in ties[1:]:
        # Resizing leaves one module under several names, and an adapter may change each in its own way.
        if model.get_submodule(name) is model.get_input_embeddings():
            shared = model.get_input_embeddings()
            model.set_submodule(name, copy.deepcopy(shared, {id(shared.weight): shared.weight}))
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    # An added bias has one value for each output.
    for name in list(shapes):
        bias = f"{name.removesuffix('.weight')}.bias"
        if (patch := adapter.patches.get(short_name(bias, prefix))) and patch.bias:
            shapes.setdefault(bias, shapes[name][:1])
    with closing(TensorReader(checkpoint.files.name, [base], prefix, adapter)) as tensors:
        check_adapter_fits(checkpoint.files.name, {short_name(name, prefix) for name in shapes}, tensors)
        changed = {*adapter.patches, *adapter.replacements, *adapter.ties}
        merged: dict[str, Any] = {}  # Layers that stay tied share one.
        for name, shape in shapes.items():
            is_resized = name in base.contents and base.contents[name].shape != shape
            if (short := short_name(name, prefix)) not in changed and not is_resized:
                continue
            path, _, attribute = name.rpartition(".")
            module = model.get_submodule(path)
            found = tensors.find([short, *adapter.ties] if short in adapter.ties else [short])
            if found not in merged:
                array = tensors.read(found, shape, transposed=type(module).__name__ == "Conv1D")
                merged[found] = torch.nn.Parameter(torch.tensor(array.astype(np.float32), device=model.device))
            is_buffer = attribute in dict(module.named_buffers(recurse=False))
            setattr(module, attribute, merged[found].data if is_buffer else merged[found])


def resize_vocabulary(model: Any, checkpoint: Checkpoint) -> None:
    """To the adapter's size. The new rows are random until its tensors replace them."""
    if checkpoint.adapter_vocab_size not in (None, len(model.get_input_embeddings().weight)):
        model.resize_token_embeddings(checkpoint.adapter_vocab_size, mean_resizing=False)


def embedding_ties(model: Any) -> list[str]:
    embedding = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    declared = model.get_expanded_tied_weights_keys(all_submodels=True)
    own = f"{embedding}.weight"
    source = declared.get(own, own)
    tied = dict.fromkeys([own, source, *(name for name in declared if declared[name] == source)])
    return [name.removesuffix(".weight") for name in tied]
