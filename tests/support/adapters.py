"""Adapters that PEFT saves, with its own model as their reference."""

import copy

import peft
import torch

from tests.support.models import Model


def _resized(base, grow):
    network = copy.deepcopy(base.theirs)
    if grow:
        network.resize_token_embeddings(network.config.vocab_size + grow, mean_resizing=False)
    return network


def save_adapter(
    base,
    folder,
    grow=0,
    seed=0,
    adapter_name="default",
    safe_serialization=True,
    save_embedding_layers="auto",
    **config,
):
    """Noise stands in for the training. `grow` adds that many tokens first."""
    torch.manual_seed(seed)
    network = peft.get_peft_model(_resized(base, grow), peft.LoraConfig(**{"r": 3, **config}), adapter_name)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += torch.randn_like(parameter) / 10 * parameter.requires_grad
    network.create_or_update_model_card = lambda _: None  # It takes longer than all the rest.
    network.save_pretrained(folder, safe_serialization, save_embedding_layers=save_embedding_layers)
    model = load_adapter(base, folder if adapter_name == "default" else folder / adapter_name, grow)
    model.trained_modules = list(dict(network.named_modules()))
    return model


def load_adapter(base, folder, grow=0):
    """As a user would: the base is resized only if the adapter does not load without that."""
    model = Model(folder)
    try:
        model.theirs = peft.PeftModel.from_pretrained(_resized(base, 0), folder)
    except (RuntimeError, IndexError):
        model.theirs = peft.PeftModel.from_pretrained(_resized(base, grow), folder)
    model.tokenizer = base.tokenizer
    return model
