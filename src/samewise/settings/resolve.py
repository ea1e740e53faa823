"""The resolver: from a request and the layers under it to one value and one source for every field."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from samewise.errors import InputError, brief
from samewise.settings.fields import FIELDS, FILTERS, read_values
from samewise.settings.generation_file import check_token_ids
from samewise.settings.layers import Defaults, Layer, Setting, Use
from samewise.settings.params import SamplingParams

LENGTH_PAIRS = (("max_tokens", "max_length"), ("min_tokens", "min_length"))


@dataclass
class Resolution:
    """What a request means, but for the lengths, which `fit_lengths` settles for each prompt."""

    layers: Sequence[Layer]
    settings: dict[str, Setting]
    notices: list[str] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        return self.settings[name].value

    @property
    def rows(self) -> int:
        """How many sequences it keeps at once."""
        if self["num_beams"] > 1:
            return int(self["num_beams"])
        return int(self["best_of"] or self["n"]) if self["do_sample"] else 1

    def cite(self, name: str) -> str:
        return f"{name}={brief(self[name])} ({self.settings[name].source})"

    def layer_of(self, *names: str) -> Layer:
        """The highest that sets any of them."""
        return next(layer for layer in self.layers if any(name in layer.values for name in names))

    def why_unused(self, name: str) -> str | None:
        """Why the field's value has no effect, if so."""
        needs, beams = FIELDS[name].needs, self["num_beams"] > 1
        if needs == "sampling" and not self["do_sample"] and not (name == "temperature" and self[name] == 0):
            return "it needs sampling" + (", and under beams that takes do_sample=True" if beams else ", which is off")
        if needs == "beams" and not beams:
            return "there is only one beam"
        for tokens, length in LENGTH_PAIRS:
            layer = self.layer_of(tokens, length)
            if name == length and tokens in layer.values:
                return f"{tokens} ({layer.source}) decides"
        if (
            name == "best_of"
            and not self["use_beam_search"]
            and (beams or not self["do_sample"])
            and self[name] != self["n"]
        ):
            return "it needs sampling with one beam"
        if name == "truncation_side" and self["truncate_prompt_tokens"] is None:
            return "truncate_prompt_tokens is unset"
        if name == "include_stop_str_in_output" and not (self["stop"] or self["stop_token_ids"]):
            return "there is no stop string or stop token"
        if name == "eos_token_id" and self["ignore_eos"]:
            return "ignore_eos is on"
        return "nothing is padded" if name == "pad_token_id" else None


def wants_logprobs(settings: Mapping[str, Setting]) -> bool:
    """Whether outputs get a cumulative logprob."""
    return (
        settings["logprobs"].value is not None
        or settings["num_beams"].value > 1
        or settings["best_of"].value is not None
    )


def resolve(
    defaults: Defaults, params: SamplingParams | None, keywords: Mapping[str, Any], use: Use = "text"
) -> Resolution:
    """Keywords go on top of `params`."""
    request = {} if params is None else {"generation_config": "none", **vars(SamplingParams(**vars(params)))}
    request |= read_values(keywords)
    check_token_ids(request, defaults.vocabulary)
    below = defaults.below(inherits=request.get("generation_config") != "none", use=use)
    layers = [_expand(layer) for layer in (Layer("request", "the request", request), *below)]
    settings = {
        name: Setting(copy.deepcopy(value) if isinstance(value, list | dict) else value, layer.source)
        for layer in reversed(layers)
        for name, value in layer.values.items()
    }
    resolution = Resolution(layers, settings)
    _decide_sampling(resolution, defaults.vocabulary)
    _check(resolution, defaults.vocabulary)
    return resolution


def _expand(layer: Layer) -> Layer:
    values = layer.values
    if not values.get("use_beam_search"):
        return layer
    beams = values.get("best_of") or values.get("num_beams") or values.get("n")
    if values.get("do_sample") or values.get("num_beams", beams) != beams:
        raise InputError(
            f"use_beam_search ({layer.source}) means do_sample=False and num_beams={beams or 1}, "
            "which the other settings contradict. Leave it out, and give num_beams."
        )
    width = {"num_beams": FIELDS["num_beams"].kind.parse("The number of beams", beams)} if beams else {}
    return layer._replace(values={**values, "do_sample": False, **width})


def _says_to_sample(values: Mapping[str, Any], vocabulary: int) -> bool | None:
    """Lines 1 to 3 of the table in docs/decoding.md."""
    if values.get("do_sample") is False or values.get("temperature") == 0:
        return False
    filters = [name for name in FILTERS if FIELDS[name].is_on(values.get(name))]
    if values.get("top_k", 0) > vocabulary:
        filters.remove("top_k")
    implied = bool(filters or "temperature" in values) and values.get("num_beams", 1) == 1
    return True if values.get("do_sample") or implied else None


def _decide_sampling(resolution: Resolution, vocabulary: int) -> None:
    layers, settings = resolution.layers, resolution.settings
    for depth, layer in enumerate(layers):
        verdict = _says_to_sample(layer.values, vocabulary) if layer.source in ("request", "override") else None
        if verdict is None:
            continue
        if not verdict and layer.values.get("do_sample"):
            resolution.notices.append(f"do_sample=True ({layer.source}) has no effect: the temperature is 0.")
        settings["do_sample"] = Setting(verdict, layer.source)
        if (
            verdict
            and resolution["num_beams"] > 1
            and not any("num_beams" in above.values for above in layers[: depth + 1])
        ):
            resolution.notices.append(
                f"{resolution.cite('num_beams')} does not apply, since the {layer.source} turns sampling on. "
                "Give num_beams as well to sample with beams."
            )
            settings["num_beams"] = Setting(1, layer.source)
        break
    else:
        settings["do_sample"] = _inherited_sampling(resolution)
    if resolution["do_sample"] and resolution["temperature"] == 0:
        resolution.notices.append(f"{resolution.cite('temperature')} does not apply, since sampling is on.")
        lower = next(layer for layer in layers if layer.values.get("temperature"))
        settings["temperature"] = Setting(lower.values["temperature"], lower.source)


def _inherited_sampling(resolution: Resolution) -> Setting:
    """Lines 4 to 6."""
    one_beam, inherited = resolution["num_beams"] == 1, resolution.settings["do_sample"]
    for name in ("n", "best_of"):
        if one_beam and (resolution[name] or 1) > 1:
            return Setting(True, resolution.settings[name].source)
    if resolution["temperature"] == 0:
        return Setting(False, resolution.settings["temperature"].source)
    # No system samples beams unless told to.
    return inherited if one_beam or inherited.source != "default" else Setting(False, "default")


def _check(resolution: Resolution, vocabulary: int) -> None:
    cite, n, beams = resolution.cite, resolution["n"], resolution["num_beams"]
    if 1 < beams < n:
        raise InputError(f"{cite('n')} is above {cite('num_beams')}. Use more beams, or a smaller n.")
    if beams == 1 and n > 1 and not resolution["do_sample"]:
        off = cite("temperature" if resolution["temperature"] == 0 else "do_sample")
        raise InputError(
            f"{cite('n')} needs sampling or beams, but there is {off} and {cite('num_beams')}. Change one of them."
        )
    if beams == 1 and (resolution["best_of"] or n) < n:
        raise InputError(f"{cite('best_of')} is below {cite('n')}. Raise it, or leave it out.")
    if resolution["stop"] and not resolution["detokenize"]:
        raise InputError(f"{cite('stop')} needs text, but there is {cite('detokenize')}. Use stop_token_ids.")
    for name in ("logprobs", "prompt_logprobs"):
        if (resolution[name] or 0) > vocabulary:
            raise InputError(
                f"{name} is {resolution[name]}, but must be from -1 to {vocabulary}, the vocabulary's size."
            )


def beneath(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Two sets of settings as one. A length in the upper one replaces both forms of it in the lower."""
    replaced = {name for pair in LENGTH_PAIRS if upper.keys() & pair for name in pair}
    return {**{name: value for name, value in lower.items() if name not in replaced}, **upper}
