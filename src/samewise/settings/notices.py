"""Says in words what a request inherited, what it skipped, and which of its values do nothing."""

from collections.abc import Iterator
from typing import Any

from samewise.errors import Notice
from samewise.settings.fields import ALL_FIELDS, FIELDS, FILTERS, TOKEN_FIELDS, in_words
from samewise.settings.layers import Defaults, Layer, Setting
from samewise.settings.params import SamplingParams
from samewise.settings.resolve import LENGTH_PAIRS, ResolvedParams, resolve
from samewise.settings.speech import USUAL_FOR_SPEECH

_SAMPLING_FIELDS = ("do_sample", "temperature", "num_beams", *FILTERS)


def describe(params: ResolvedParams, defaults: Defaults, *, from_object: bool) -> Iterator[Notice]:
    """`from_object` says that the caller gave a SamplingParams."""
    yield from _unused(params, defaults)
    for layer in params.layers:
        if layer.source in ("override", "model") and (values := in_effect(params, layer)):
            to_keep = _kept_under_none(layer) | (USUAL_FOR_SPEECH if defaults.for_speech else frozenset())
            advice = ' To skip this, pass generation_config="none".' if values.keys() - to_keep else ""
            yield Notice("inherited", f"From {layer.origin}: {in_words(values)}.{advice}")

    skipped = [(layer, "the engine's generation_config sets it aside") for layer in defaults.switched_off]
    if params.generation_config == "none":
        reason = 'generation_config is "none"' + (", as in a SamplingParams by default" if from_object else "")
        skipped += [(layer, reason) for layer in defaults.inherited]
    for layer, reason in skipped:
        if values := {name: value for name, value in changes(layer).items() if name not in _kept_under_none(layer)}:
            yield Notice("not_applied", f"Not applied, since {reason}: {in_words(values)} in {layer.origin}.")

    request = params.layers[0].values
    is_greedy = not params.do_sample and params.num_beams == 1 and params.max_tokens != 0
    if from_object and is_greedy and not any(name in request for name in _SAMPLING_FIELDS):
        greedy = "This SamplingParams has no sampling field, so it is greedy."
        yield Notice("assumed", f"{greedy} vLLM would sample: give a temperature for that.")
    yield from defaults.notices


def _kept_under_none(layer: Layer) -> frozenset[str]:
    return TOKEN_FIELDS if layer.source == "model" else frozenset()


def changes(layer: Layer) -> dict[str, Any]:
    """The layer's values that differ from the built-in ones, but for the model's own token ids."""
    return {
        name: value
        for name, value in layer.values.items()
        if ALL_FIELDS[name].is_on(value) and not (layer.is_own and name in TOKEN_FIELDS)
    }


def in_effect(params: ResolvedParams, layer: Layer) -> dict[str, Any]:
    """Those of its changes that this request uses."""

    def decides(name: str) -> bool:
        rivals = next((pair for pair in LENGTH_PAIRS if name in pair), (name,))
        is_unchanged = params.settings[name] == Setting(layer.values[name], layer.source)
        return params.layer_of(*rivals) is layer and is_unchanged

    return {name: value for name, value in changes(layer).items() if decides(name) and not params.why_unused(name)}


def inherited_params(defaults: Defaults) -> SamplingParams:
    """It shows the layered values without giving them, so that they still yield as inherited ones do."""
    params = resolve(defaults.without_faults(), None, {})
    shown = {name: setting.value for name, setting in params.settings.items()}
    for tokens, length in LENGTH_PAIRS:
        shown[length if params.why_unused(length) else tokens] = None
    result = SamplingParams(generation_config="auto")
    result._inherited = {
        name: value for name, value in shown.items() if name in FIELDS and value != FIELDS[name].default
    }
    return result


def _unused(params: ResolvedParams, defaults: Defaults) -> Iterator[Notice]:
    eos, wants_logprobs = params.eos_tokens, params.computes_logprobs or params.prompt_logprobs is not None
    for name, setting in params.settings.items():
        if setting.source not in ("request", "override") or not ALL_FIELDS[name].is_on(setting.value):
            continue
        reason = params.why_unused(name)
        if name == "top_k" and setting.value > defaults.vocab_size:
            reason = f"the vocabulary has only {defaults.vocab_size} tokens"
        elif name in ("bos_token_id", "decoder_start_token_id") and not defaults.has_encoder:
            reason = "this model starts from the prompt"
        elif name == "bos_token_id" and params.decoder_start_token_id is not None:
            reason = "decoder_start_token_id decides"
        elif name == "logprobs_mode" and not wants_logprobs:
            reason = "no logprobs were asked for"
        elif name in ("min_tokens", "min_length") and not (eos or params.stop_token_ids):
            reason = "there is no EOS or stop token to mask"
        elif name == "exponential_decay_length_penalty" and not (eos or params.stop_token_ids):
            reason = "there is no EOS or stop token to raise"
        elif name == "use_beam_search" and params.num_beams == 1:
            reason = "n and best_of leave only one beam"
        elif name == "temperature" and params.max_tokens == 0 and params.logprobs_mode != "temperature_logprobs":
            reason = "nothing is generated, and logprobs_mode is not temperature_logprobs"
        elif name == "bad_words_ids" and any([token] in setting.value for token in eos):
            text = "As in transformers, a bad word that is just an EOS is not banned. Use suppress_tokens for that."
            yield Notice("no_effect", text)
        if reason:
            yield params.no_effect(name, reason)
