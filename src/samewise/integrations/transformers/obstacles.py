"""What would make transformers' answer differ from that of the model's weights alone."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from samewise.errors import brief
from samewise.models import registry

_KNOWN_MODULES = (
    *("transformers.models.", "transformers.activations", "transformers.pytorch_utils", "peft."),
    *("torch.nn.modules.", "torch._dynamo.", "torch.distributed.algorithms._checkpoint."),
)
# These only record outputs, or make inputs need gradients.
_HARMLESS_HOOKS = ("output_capturing_hook", "make_inputs_require_grad", "make_inputs_require_grads")
_FOREIGN_ARGUMENTS = (
    *("inputs_embeds", "decoder_inputs_embeds", "encoder_outputs", "position_ids", "cache", "past_key_values"),
    *("assistant_model", "negative_prompt_ids", "custom_generate"),
)
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample", "group_beam_search", "assisted_generation")
_PREPARED = {"attention_mask", "decoder_attention_mask", "encoder_outputs", "position_ids", "labels", "logits_to_keep"}
_PREPARED |= {"use_cache", "cache", "past_key_values"}


class ObstacleError(Exception):
    """Its message completes "since". Nothing of the call has been seen by its streamer or callbacks yet."""


def refuse_first(obstacles: Iterator[str]) -> None:
    if obstacle := next(obstacles, None):
        raise ObstacleError(obstacle)


def in_model(model: Any, config: Mapping[str, Any], max_model_len: int | None) -> Iterator[str]:
    if lacking := registry.obstacle(config, max_model_len):
        yield f"it has no kernels for {lacking}"
    if registry.model_type_of({"architectures": [type(model).__name__]}) != config["model_type"]:
        yield f"it has no kernels for the class {type(model).__name__}"
    if "prepare_inputs_for_generation" in vars(model):
        yield "the model's inputs are changed on their way in, as by prompt tuning"
    for name, module in model.named_modules():
        # Mixed precision wraps the whole model's forward.
        if not type(module).__module__.startswith(_KNOWN_MODULES) or _is_patched(module, allows_wrapping=not name):
            yield f"{name or 'the model'} is a {type(module).__name__} with code of its own"
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        if any(getattr(hook, "__name__", None) not in _HARMLESS_HOOKS for hook in hooks):
            yield f"{name or 'the model'} has a forward hook"
    for name, tensor in model.named_parameters():
        if tensor.device.type != "cpu":
            yield f"the model is on {tensor.device}, and attach runs only on the CPU"
        if type(tensor.data) is not torch.Tensor or not tensor.is_floating_point():
            yield f"{name} is quantized or sharded"


def _is_patched(module: Any, *, allows_wrapping: bool) -> bool:
    forward = vars(module).get("forward")
    is_own = getattr(forward, "__func__", None) is type(module).forward
    return forward is not None and not is_own and not (allows_wrapping and hasattr(forward, "__wrapped__"))


def in_arguments(arguments: Mapping[str, Any]) -> Iterator[str]:
    yield from (f"the call has {name}" for name in _FOREIGN_ARGUMENTS if arguments.get(name) is not None)
    if arguments.get("synced_gpus"):
        yield "the call has synced_gpus"
    if arguments.get("cache_implementation") == "paged":
        yield "the call asks for transformers' own continuous batching"


def in_prepared_call(config: Any, model_kwargs: Mapping[str, Any], streamer: Any) -> Iterator[str]:
    """`config` is the GenerationConfig with all its defaults."""
    for name, value in model_kwargs.items():
        # A wrapper has an empty dict of encoded images.
        if name not in _PREPARED and value is not None and not (isinstance(value, dict) and not value):
            yield f"the call has {name}"
    if (mode := config.get_generation_mode().value) not in _MODES:
        yield f"it has no {mode.replace('_', ' ')}"
    if config.token_healing:
        yield "it has no token_healing"
    if config.cache_implementation == "quantized":
        yield f"the call has cache_implementation={brief(config.cache_implementation)}"
    if streamer is not None and config.num_beams > 1:
        yield "the call has a streamer and beams"
