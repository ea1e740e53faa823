"""Says in words what a request inherited, what it skipped, and which of its values do nothing."""

from collections.abc import Iterator
from typing import Any

from samewise.settings.fields import FIELDS, FILTERS, TOKEN_FIELDS, in_words
from samewise.settings.layers import Defaults, Layer, Setting
from samewise.settings.params import SamplingParams
from samewise.settings.resolve import LENGTH_PAIRS, Resolution, resolve, wants_logprobs

_SAMPLING_FIELDS = ("do_sample", "temperature", "num_beams", *FILTERS)


def describe(resolution: Resolution, defaults: Defaults, *, from_object: bool) -> list[str]:
    notices = [*resolution.notices, *_unused(resolution, defaults)]
    for layer in resolution.layers:
        if layer.source in ("override", "model") and (values := in_effect(resolution, layer)):
            advice = ' To skip this, pass generation_config="none".' if values.keys() - _kept_under_none(layer) else ""
            notices.append(f"From {layer.origin}: {in_words(values)}.{advice}")

    skipped = [(layer, "the engine's generation_config sets it aside") for layer in defaults.switched_off]
    if resolution["generation_config"] == "none":
        reason = 'generation_config is "none"' + (", as in a SamplingParams by default" if from_object else "")
        skipped += [(layer, reason) for layer in defaults.inherited]
    for layer, reason in skipped:
        if values := {name: value for name, value in changes(layer).items() if name not in _kept_under_none(layer)}:
            notices.append(f"Not applied, since {reason}: {in_words(values)} in {layer.origin}.")

    request = resolution.layers[0].values
    is_greedy = not resolution["do_sample"] and resolution["num_beams"] == 1 and resolution["max_tokens"] != 0
    if from_object and is_greedy and not any(name in request for name in _SAMPLING_FIELDS):
        notices.append(
            "This SamplingParams has no sampling field, so it is greedy. vLLM would sample: "
            "give a temperature for that."
        )
    return [*notices, *defaults.notices]


def _kept_under_none(layer: Layer) -> frozenset[str]:
    return TOKEN_FIELDS if layer.source == "model" else frozenset()


def changes(layer: Layer) -> dict[str, Any]:
    """The layer's values that differ from the built-in ones, but for the model's own token ids."""
    return {
        name: value
        for name, value in layer.values.items()
        if FIELDS[name].is_on(value) and not (layer.is_own and name in TOKEN_FIELDS)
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
    """It shows the layered values without giving them, so that they still yield as inherited ones do."""
    resolution = resolve(defaults, None, {})
    shown = {name: setting.value for name, setting in resolution.settings.items()}
    for tokens, length in LENGTH_PAIRS:
        shown[length if resolution.why_unused(length) else tokens] = None
    params = SamplingParams(generation_config="auto")
    params._inherited = {name: value for name, value in shown.items() if value != FIELDS[name].default}
    return params


def _unused(resolution: Resolution, defaults: Defaults) -> Iterator[str]:
    eos = [] if resolution["ignore_eos"] else resolution["eos_token_id"] or []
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
        elif (
            name == "logprobs_mode"
            and not wants_logprobs(resolution.settings)
            and resolution["prompt_logprobs"] is None
        ):
            reason = "no logprobs were asked for"
        elif name in ("min_tokens", "min_length") and not (eos or resolution["stop_token_ids"]):
            reason = "there is no EOS or stop token to mask"
        elif name == "use_beam_search" and resolution["num_beams"] == 1:
            reason = "n and best_of leave only one beam"
        elif (
            name == "temperature"
            and resolution["max_tokens"] == 0
            and resolution["logprobs_mode"] != "temperature_logprobs"
        ):
            reason = "nothing is generated, and logprobs_mode is not temperature_logprobs"
        elif name == "bad_words_ids" and any([token] in setting.value for token in eos):
            yield "As in transformers, a bad word that is just an EOS is not banned. Use suppress_tokens for that."
        if reason:
            yield f"{resolution.cite(name)} has no effect: {reason}."
