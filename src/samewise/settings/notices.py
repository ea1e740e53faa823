"""Says in words what a request inherited, what it skipped, and which of its values do nothing."""

from collections.abc import Iterator
from typing import Any

from samewise.settings.fields import FIELDS, FILTERS, TOKEN_FIELDS, in_words
from samewise.settings.layers import Defaults, Layer, Setting
from samewise.settings.params import SamplingParams
from samewise.settings.resolve import LENGTH_PAIRS, Resolution, resolve

_SAMPLING_FIELDS = ("do_sample", "temperature", "num_beams", *FILTERS)


def describe(resolution: Resolution, defaults: Defaults, *, from_object: bool) -> list[str]:
    notices = [*resolution.notices, *_unused(resolution, defaults)]
    for layer in resolution.layers:
        if layer.source in ("override", "model") and (values := in_effect(resolution, layer)):
            notices.append(f'From {layer.origin}: {in_words(values)}. To skip this, pass generation_config="none".')

    skipped = [(layer, "the engine's generation_config sets it aside") for layer in defaults.switched_off]
    if resolution["generation_config"] == "none":
        reason = 'generation_config is "none"' + (", as in a SamplingParams by default" if from_object else "")
        skipped += [(layer, reason) for layer in defaults.inherited]
    for layer, reason in skipped:
        if values := changes(layer):
            notices.append(f"Not applied, since {reason}: {in_words(values)} in {layer.origin}.")

    request = resolution.layers[0].values
    is_greedy = not resolution["do_sample"] and resolution["num_beams"] == 1 and resolution["max_tokens"] != 0
    if from_object and is_greedy and not any(name in request for name in _SAMPLING_FIELDS):
        notices.append(
            "This SamplingParams has no sampling field, so it is greedy. vLLM would sample: "
            "give a temperature for that."
        )
    return [*notices, *defaults.notices]


def changes(layer: Layer) -> dict[str, Any]:
    """The layer's values that differ from the built-in ones, token ids aside."""
    return {
        name: value for name, value in layer.values.items() if name not in TOKEN_FIELDS and FIELDS[name].is_on(value)
    }


def in_effect(resolution: Resolution, layer: Layer) -> dict[str, Any]:
    """Those of its changes that this request uses."""

    def decides(name: str) -> bool:
        rivals = next((pair for pair in LENGTH_PAIRS if name in pair), (name,))
        return resolution.layer_of(*rivals) is layer and resolution.settings[name] == Setting(
            layer.values[name], layer.source
        )

    return {name: value for name, value in changes(layer).items() if decides(name) and not resolution.why_unused(name)}


def inherited_params(defaults: Defaults) -> SamplingParams:
    """Leaves out what has no effect, since in a request a temperature alone would turn sampling on."""
    resolution = resolve(defaults, None, {})
    values = {
        name: setting.value
        for name, setting in resolution.settings.items()
        if (setting.source == "override" if name in TOKEN_FIELDS else setting.source != "default")
        and not resolution.why_unused(name)
    }
    for tokens, length in LENGTH_PAIRS:
        if length in values:
            values.pop(tokens, None)
    if not resolution["do_sample"] and not resolve(defaults, SamplingParams(), {})["do_sample"]:
        # So that a temperature set on the object later turns sampling on.
        values.pop("do_sample", None)
    return SamplingParams(**values)


def _unused(resolution: Resolution, defaults: Defaults) -> Iterator[str]:
    for name, setting in resolution.settings.items():
        if setting.source not in ("request", "override") or not FIELDS[name].is_on(setting.value):
            continue
        reason = resolution.why_unused(name)
        if name == "top_k" and setting.value > defaults.vocabulary:
            reason = f"the vocabulary has only {defaults.vocabulary} tokens"
        elif name in ("bos_token_id", "decoder_start_token_id") and not defaults.has_encoder:
            reason = "this model starts from the prompt"
        elif name == "bos_token_id" and resolution["decoder_start_token_id"] is not None:
            reason = "decoder_start_token_id decides"
        elif name == "logprobs_mode" and not wants_logprobs(resolution) and resolution["prompt_logprobs"] is None:
            reason = "no logprobs were asked for"
        if reason:
            yield f"{resolution.cite(name)} has no effect: {reason}."


def wants_logprobs(resolution: Resolution) -> bool:
    return resolution["logprobs"] is not None or resolution["num_beams"] > 1 or resolution["best_of"] is not None
