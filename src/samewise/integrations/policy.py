"""A model under training, as the plain weights that an engine takes."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from samewise.errors import InputError

# Where torch.compile and activation checkpointing keep what they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


def unwrapped(module: Any) -> Any:
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return unwrapped(module.module)
    if inner := [child for name, child in module.named_children() if name in _WRAPPED]:
        return unwrapped(inner[0])
    if hasattr(type(module), "get_base_model"):
        if module.active_peft_config.is_prompt_learning:
            raise InputError("Prompt tuning cannot be merged into the weights. Use LoRA, or train them all.")
        return unwrapped(module.get_base_model())
    if "original_module" in dict(module.named_children()):
        return _saved_copy(module)
    return module


def _saved_copy(wrapper: Any) -> Any:
    """PEFT trains a copy of each of its `modules_to_save`."""
    if (copies := getattr(wrapper, "modules_to_save", None)) is None:
        raise InputError(f"PEFT's {type(wrapper).__name__} is not supported. Use modules_to_save.")
    active = [] if wrapper.disable_adapters else [name for name in wrapper.active_adapters if name in copies]
    return unwrapped(copies[active[0]] if active else wrapper.original_module)


def plain_weights(model: Any) -> dict[str, torch.Tensor]:
    """Under transformers' names, with adapters merged, and each tied tensor once. The model is left as it was."""
    first_names: dict[int, tuple[str, torch.Tensor]] = {}
    with torch.no_grad():
        for name, tensor in _walk(model, ""):
            first_names.setdefault(id(tensor), (name, tensor))
    return {name: tensor.detach() for name, tensor in first_names.values()}


def _walk(module: Any, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    module = unwrapped(module)
    if hasattr(type(module), "get_base_layer"):
        yield from ((prefix + name, tensor) for name, tensor in _merged(module).items())
        return
    yield from (
        (prefix + name, tensor) for name, tensor in module.state_dict(keep_vars=True).items() if "." not in name
    )
    for name, child in module.named_children():
        yield from _walk(child, f"{prefix}{name}.")


def stand_in(module: Any) -> Any:
    """A copy that shares only the tensors, so that other threads see no change to it. It has no wrapped forward."""
    if "_orig_mod" in module._modules:
        return stand_in(module._orig_mod)
    other = copy.copy(module)
    own = vars(other)
    own |= {name: copy.copy(value) for name, value in own.items() if isinstance(value, list | dict)}
    own.pop("forward", None)
    other._modules.update({name: stand_in(child) for name, child in module._modules.items() if child is not None})
    if hasattr(type(module), "get_base_layer") and module.merged and module.disable_adapters:
        _with_own_weights(other).unmerge()  # As PEFT does at its next forward pass.
    return other


def _with_own_weights(layer: Any, dtype: torch.dtype | None = None) -> Any:
    """For a stand-in of one of PEFT's layers, whose merging writes to them."""
    base = layer.get_base_layer()
    for name, parameter in list(base.named_parameters(recurse=False)):
        setattr(base, name, torch.nn.Parameter(parameter.detach().to(dtype=dtype, copy=True), requires_grad=False))
    return layer


def _merged(layer: Any) -> dict[str, torch.Tensor]:
    """In float32, since rounding would change the adapter."""
    if not (layer.merged or layer.disable_adapters):
        if not all(parameter.is_floating_point() for parameter in layer.get_base_layer().parameters()):
            raise InputError("An adapter on quantized weights cannot be merged. Load the base model unquantized.")
        layer = _with_own_weights(stand_in(layer), torch.float32)
        with torch.autocast(next(layer.parameters()).device.type, enabled=False):
            layer.merge()
        return dict(layer.get_base_layer().named_parameters())
    return dict(stand_in(layer).get_base_layer().named_parameters())


def plain_config(model: Any, weights: dict[str, torch.Tensor]) -> Any:
    """The one that goes with its `plain_weights`."""
    base = unwrapped(model)
    config, head = copy.deepcopy(base.config), base.get_output_embeddings()
    # An adapter may have parted the head from the embedding.
    if any(module is head and f"{name}.weight" in weights for name, module in base.named_children()):
        config.tie_word_embeddings = False
    return config


def save_plain(model: Any, tokenizer: Any, folder: Path) -> None:
    """A checkpoint of the model as it is now, without a generation file."""
    weights = plain_weights(model)
    plain_config(model, weights).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    save_file({name: tensor.cpu().contiguous() for name, tensor in weights.items()}, folder / "model.safetensors")
