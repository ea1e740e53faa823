"""The resolver: from a request and the layers under it to one value and one source for every field."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from samewise.errors import InputError, Notice, brief
from samewise.settings.fields import ALL_FIELDS, FIELDS, FILTERS, GenerationSettings, read_values
from samewise.settings.generation_file import check_token_ids
from samewise.settings.layers import Defaults, Layer, Setting, Use
from samewise.settings.params import SamplingParams
from samewise.settings.speech import REFUSED_FOR_SPEECH, SpeechSettings

LENGTH_PAIRS = (("max_tokens", "max_length"), ("min_tokens", "min_length"))


@dataclass(frozen=True, eq=False, kw_only=True)
class ResolvedParams(GenerationSettings, SpeechSettings):
    """What a request means. A call's prompts share one, until `fit_lengths` makes a copy for each."""

    settings: Mapping[str, Setting]
    """The same values by name, each with its source, as an output shows them."""
    layers: Sequence[Layer]
    """Where they were looked for, highest first."""
    use: Use
    notices: Sequence[Notice] = ()

    def updated(self, *notices: Notice, **settings: Setting) -> Self:
        """A copy with more notices, and with these settings replaced."""
        result = copy.copy(self)  # `dataclasses.replace` is far slower, and each request makes several.
        vars(result).update({name: setting.value for name, setting in settings.items()})
        vars(result).update(settings={**self.settings, **settings}, notices=[*self.notices, *notices])
        return result

    @property
    def num_sequences(self) -> int:
        """How many it keeps at once."""
        samples = self.best_of or self.n
        if self.falls_back and not self.do_sample:
            return max(self.num_beams, samples)
        if self.num_beams > 1:
            return self.num_beams
        return samples if self.do_sample else 1

    @property
    def has_beam_groups(self) -> bool:
        return self.num_beams > 1 and self.num_beam_groups > 1

    @property
    def computes_logprobs(self) -> bool:
        """Whether its outputs get a cumulative logprob."""
        return (
            self.logprobs is not None
            or self.logprob_threshold is not None
            or self.num_beams > 1
            or self.best_of is not None
        )

    @property
    def is_for_speech(self) -> bool:
        return "language" in self.settings

    @property
    def measures_windows(self) -> bool:
        """Whether a transcription's windows get their mean logprob."""
        return self.logprobs is not None or self.logprob_threshold is not None

    @property
    def eos_tokens(self) -> list[int]:
        return [] if self.ignore_eos else self.eos_token_id or []

    @property
    def padding_token(self) -> int:
        """What transformers would go on with, after a sequence's end."""
        return (self.eos_token_id or [0])[0] if self.pad_token_id is None else self.pad_token_id

    def cite(self, name: str) -> str:
        return f"{name}={brief(self.settings[name].value)} ({self.settings[name].source})"

    def layer_of(self, *names: str) -> Layer:
        """The highest that sets any of them."""
        return next(layer for layer in self.layers if any(name in layer.values for name in names))

    def why_unused(self, name: str) -> str | None:
        """Why the field's value has no effect, if so."""
        needs, has_beams = ALL_FIELDS[name].needs, self.num_beams > 1
        if reason := self.why_unused_in_speech(name):
            return reason
        may_sample = self.do_sample or (self.falls_back and name != "temperature")
        if needs == "sampling" and not may_sample and not (name == "temperature" and self.temperature == 0):
            hint = (
                ", and under beams that takes do_sample=True"
                if has_beams and not self.is_for_speech
                else ", which is off"
            )
            return f"it needs sampling{hint}"
        if needs == "beams" and not has_beams:
            return "there is only one beam"
        if name == "diversity_penalty" and not self.has_beam_groups:
            return "there is only one group of beams"
        for tokens, length in LENGTH_PAIRS:
            if name == length and tokens in (layer := self.layer_of(tokens, length)).values:
                return f"{tokens} ({layer.source}) decides"
        draws_samples = (self.do_sample and not has_beams) or self.falls_back
        if name == "best_of" and not (self.use_beam_search or draws_samples) and self.best_of != self.n:
            return "it needs sampling with one beam"
        if name == "truncation_side" and self.truncate_prompt_tokens is None:
            return "truncate_prompt_tokens is unset"
        if name == "include_stop_str_in_output" and not (self.stop or self.stop_token_ids):
            return "there is no stop string or stop token"
        if name == "eos_token_id" and self.ignore_eos:
            return "ignore_eos is on"
        return "nothing is padded" if name == "pad_token_id" and not self.has_beam_groups else None

    def no_effect(self, name: str, reason: str) -> Notice:
        is_override = self.settings[name].source == "override"
        return Notice(
            "override_no_effect" if is_override else "no_effect", f"{self.cite(name)} has no effect: {reason}."
        )


def resolve(
    defaults: Defaults, given: SamplingParams | None, keywords: Mapping[str, Any], use: Use = "text"
) -> ResolvedParams:
    """Keywords go on top of `given`."""
    request = {} if given is None else {"generation_config": "none", **vars(SamplingParams(**vars(given)))}
    request |= read_values(keywords, for_speech=defaults.for_speech)
    check_token_ids(request, defaults.vocab_size)
    below = defaults.below(inherits=request.get("generation_config") != "none", use=use)
    layers = [_expand(layer) for layer in (Layer("request", "the request", request), *below)]
    settings = {
        name: Setting(_copied(value), layer.source)
        for layer in reversed(layers)
        for name, value in layer.values.items()
    }
    values = {name: setting.value for name, setting in settings.items()}
    params = ResolvedParams(**values, settings=settings, layers=layers, use=use)
    params = _decide_for_speech(params) if defaults.for_speech else _decide_sampling(params, defaults.vocab_size)
    if params.do_sample and params.temperature == 0:
        notice = Notice("not_applied", f"{params.cite('temperature')} does not apply, since sampling is on.")
        lower = next(layer for layer in layers if layer.values.get("temperature"))
        params = params.updated(notice, temperature=Setting(lower.values["temperature"], lower.source))
    _check_inherited(params)
    _check(params, defaults.vocab_size)
    return _settle_beam_groups(params) if params.has_beam_groups else params


def _copied(value: Any) -> Any:
    """So that no output's settings can change a layer. `deepcopy` would visit each of a million labels."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_copied, value)) if {list, dict} & set(map(type, value)) else value.copy()
    return value


def _expand(layer: Layer) -> Layer:
    """Spells out use_beam_search."""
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


def _says_to_sample(values: Mapping[str, Any], vocab_size: int) -> bool | None:
    """Lines 1 to 3 of the table in docs/decoding.md."""
    if values.get("do_sample") is False or values.get("temperature") == 0:
        return False
    filters = [name for name in FILTERS if FIELDS[name].is_on(values.get(name))]
    if values.get("top_k", 0) > vocab_size:
        filters.remove("top_k")
    implied = bool(filters or "temperature" in values) and values.get("num_beams", 1) == 1
    return True if values.get("do_sample") or implied else None


def _decide_sampling(params: ResolvedParams, vocab_size: int) -> ResolvedParams:
    """The highest layer that speaks of sampling decides, but a model's file only through `_inherited_sampling`."""
    for depth, layer in enumerate(params.layers):
        samples = _says_to_sample(layer.values, vocab_size) if layer.source in ("request", "override") else None
        if samples is None:
            continue
        if not samples and layer.values.get("do_sample"):
            params = params.updated(params.no_effect("do_sample", "the temperature is 0"))
        inherits_beams = not any("num_beams" in above.values for above in params.layers[: depth + 1])
        if samples and params.num_beams > 1 and inherits_beams:
            text = (
                f"{params.cite('num_beams')} does not apply, since the {layer.source} turns sampling on. "
                "Give num_beams as well to sample with beams."
            )
            params = params.updated(Notice("not_applied", text), num_beams=Setting(1, layer.source))
        return params.updated(do_sample=Setting(samples, layer.source))
    return params.updated(do_sample=_inherited_sampling(params))


def _decide_for_speech(params: ResolvedParams) -> ResolvedParams:
    """As in transformers, a model's file cannot turn sampling on, and sampling drops the beams."""
    for name, advice in REFUSED_FOR_SPEECH.items():
        if FIELDS[name].is_on(params.settings[name].value):
            raise InputError(f"A transcription cannot have {params.cite(name)}. {advice}")
    if params.max_tokens == 0:
        raise InputError(f"A transcription cannot have {params.cite('max_tokens')}. Raise it, or leave it out.")
    if params.structured_outputs and params.suppress_tokens and params.settings["suppress_tokens"].source == "model":
        notice = Notice("not_applied", "The model's suppress_tokens does not apply, since structured_outputs decides.")
        params = params.updated(notice, suppress_tokens=Setting(None, params.settings["structured_outputs"].source))
    layer = params.layer_of("do_sample", "temperature")
    is_asked = bool(layer.values.get("do_sample", True) and layer.values.get("temperature", 1))
    if layer.source in ("request", "override"):
        params = params.updated(do_sample=Setting(is_asked, layer.source))
    else:
        notices = [params.no_effect("do_sample", "only a temperature that you give makes Whisper sample")]
        params = params.updated(
            *notices * (params.do_sample and layer.source == "model"), do_sample=Setting(False, "default")
        )
    if params.do_sample and params.num_beams > 1:
        notice = Notice("not_applied", f"{params.cite('num_beams')} does not apply, since sampling is on.")
        params = params.updated(notice, num_beams=Setting(1, layer.source))
    return params


def _inherited_sampling(params: ResolvedParams) -> Setting:
    """Lines 4 to 6."""
    one_beam, inherited = params.num_beams == 1, params.settings["do_sample"]
    for name, count in (("n", params.n), ("best_of", params.best_of or 1)):
        if one_beam and count > 1:
            return Setting(True, params.settings[name].source)
    if params.temperature == 0:
        return Setting(False, params.settings["temperature"].source)
    # No system samples beams unless told to.
    return inherited if one_beam or inherited.source != "default" else Setting(False, "default")


def _check_inherited(params: ResolvedParams) -> None:
    """Refuses a bad value of a model's file, unless this request replaces it or has no use for it."""
    for depth, layer in enumerate(params.layers):
        for name, problem in layer.faults:
            rivals = next((pair for pair in LENGTH_PAIRS if name in pair), (name,))
            is_replaced = any(rival in above.values for above in params.layers[:depth] for rival in rivals)
            is_replaced |= params.settings[name].source in ("request", "override")
            is_replaced |= name != rivals[0] and rivals[0] in layer.values
            if not is_replaced and not (ALL_FIELDS[name].needs and params.why_unused(name)):
                raise InputError(f'In {layer.origin}, {problem} Give {name} yourself, or generation_config="none".')


def _check(params: ResolvedParams, vocab_size: int) -> None:
    cite, n, beams = params.cite, params.n, params.num_beams
    if 1 < beams < n:
        raise InputError(f"{cite('n')} is above {cite('num_beams')}. Use more beams, or a smaller n.")
    if beams == 1 and n > 1 and not params.do_sample:
        off = cite("temperature" if params.temperature == 0 else "do_sample")
        raise InputError(
            f"{cite('n')} needs sampling or beams, but there is {off} and {cite('num_beams')}. Change one of them."
        )
    if beams == 1 and (params.best_of or n) < n:
        raise InputError(f"{cite('best_of')} is below {cite('n')}. Raise it, or leave it out.")
    if params.stop and not params.detokenize:
        raise InputError(f"{cite('stop')} needs text, but there is {cite('detokenize')}. Use stop_token_ids.")
    for name, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
        if (count or 0) > vocab_size:
            raise InputError(f"{name} is {count}, but must be from -1 to {vocab_size}, the vocabulary's size.")


def _settle_beam_groups(params: ResolvedParams) -> ResolvedParams:
    """Groups that cannot be formed are an error, unless they come from the model's file."""
    if params.num_beams % params.num_beam_groups:
        problem = f"it does not divide {params.cite('num_beams')}"
    elif params.do_sample:
        problem = f"diverse beams cannot sample, and there is {params.cite('do_sample')}"
    elif not params.diversity_penalty:
        problem = "without a diversity_penalty all the groups would be alike"
    else:
        return params
    if params.settings["num_beam_groups"].source != "model":
        raise InputError(f"{params.cite('num_beam_groups')} cannot apply: {problem}. Change one of them.")
    notice = Notice("not_applied", f"{params.cite('num_beam_groups')} does not apply: {problem}.")
    return params.updated(notice, num_beam_groups=Setting(1, "default"))


def beneath(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Two sets of settings as one. A length in the upper one replaces both forms of it in the lower."""
    replaced = {name for pair in LENGTH_PAIRS if upper.keys() & pair for name in pair}
    return {**{name: value for name, value in lower.items() if name not in replaced}, **upper}
