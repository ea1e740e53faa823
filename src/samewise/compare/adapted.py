"""The reference for a model with an adapter: PEFT's own layers, which share no code with our merging."""

import importlib.util
import warnings
from typing import Any

import torch

from samewise.backends.transformers.adapter import resize_vocabulary
from samewise.checkpoint import Checkpoint
from samewise.checkpoint.adapter_config import CONFIG
from samewise.errors import LoadError, first_line


def require_peft() -> None:
    if not importlib.util.find_spec("peft"):
        raise LoadError("samewise compare checks an adapter against PEFT. Install it: pip install peft")


def with_adapter(model: Any, checkpoint: Checkpoint) -> Any:
    if not (files := checkpoint.adapter_files):
        return model
    peft = importlib.import_module("peft")
    folder = str(files.path(CONFIG).parent)
    resize_vocabulary(model, checkpoint)
    try:
        if checkpoint.adapter_vocab_size:
            _untie_saved_head(model, peft.load_peft_weights(folder, device="cpu"))
        with warnings.catch_warnings(action="ignore"):  # They advise on training and merging.
            wrapped = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
    except Exception as error:  # PEFT raises every kind.
        raise LoadError(f"PEFT {peft.__version__} cannot load {files.name} ({first_line(error)}).") from error
    # Its layers are put in place, and in there the modules keep their names.
    return wrapped.get_base_model().eval()


def _untie_saved_head(model: Any, saved: dict[str, Any]) -> None:
    """transformers 5 ties Flan-T5's head when it resizes. An adapter from version 4 holds the two apart."""
    head, embedding = (saved.get(f"base_model.model.{name}.weight") for name in ("lm_head", "shared"))
    if head is not None and embedding is not None and "base_model.model.shared.original_module.weight" not in saved:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
