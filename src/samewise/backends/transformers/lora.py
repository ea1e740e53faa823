"""A request's adapter on one of transformers' models, as hooks that last for one forward call."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from samewise.backends.runner import LoraTargets
from samewise.backends.torch_support import TorchLora
from samewise.backends.transformers.adapter import embedding_ties
from samewise.checkpoint.names import short_name


class LoraHooks:
    def __init__(self, model: Any, vocab_size: int) -> None:
        prefix, ties = f"{model.base_model_prefix}.", embedding_ties(model)
        self._modules: Mapping[str, Any] = {
            short_name(name, prefix): module
            for name, module in model.named_modules()
            if type(module) in (torch.nn.Linear, Conv1D)
            or (isinstance(module, torch.nn.Embedding) and len(module.weight) == vocab_size)
        }
        shapes = {name: _shape(module) for name, module in self._modules.items()}
        self.targets = LoraTargets(prefix, [short_name(name, prefix) for name in ties], shapes)

    @contextmanager
    def applying(self, lora: TorchLora | None) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, pair in (lora.layers if lora else {}).items():
                hooks.enter_context(self._modules[name].register_forward_hook(partial(_add_low_rank, pair)))
            yield


def _shape(module: Any) -> tuple[int, int]:
    rows, columns = module.weight.shape
    return (rows, columns) if isinstance(module, torch.nn.Linear) else (columns, rows)


def _add_low_rank(pair: tuple[torch.Tensor, torch.Tensor], module: Any, inputs: Any, output: Any) -> Any:
    down, up = pair
    if isinstance(module, torch.nn.Embedding):
        return output + down.T[inputs[0]] @ up.T * getattr(module, "embed_scale", 1.0)
    return output + inputs[0] @ down.T @ up.T
