"""The layers under a request: the engine's override, the model's file, and the built-in defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from samewise.errors import Notice
from samewise.settings.fields import FIELDS, TOKEN_FIELDS, GenerationSettings
from samewise.settings.speech import SPEECH_FIELDS

Source = Literal["request", "override", "model", "default"]
Use = Literal["text", "chat", "file"]
"""What a request is for, which decides its default length. A batch file's whole texts need more than the usual."""

# What each system does differently from samewise. A max_tokens of None is the rest of the context.
SYSTEMS: dict[str, dict[Use, dict[str, Any]]] = {
    "samewise": {"text": {}, "chat": {"max_tokens": None}, "file": {"max_tokens": 512}},
    "vllm": {"text": {"do_sample": True, "max_tokens": 16}, "chat": {"do_sample": True, "max_tokens": None}},
    "tgi": {"text": {"max_tokens": None}, "chat": {"max_tokens": None}},
    "transformers": {"text": {"max_tokens": 20, "top_k": 50}, "chat": {"max_tokens": 20, "top_k": 50}},
}


@dataclass(frozen=True, slots=True)
class Setting:
    value: Any
    source: Source


def values_of(settings: Mapping[str, Setting]) -> GenerationSettings:
    """An output's `settings`, typed."""
    return GenerationSettings(**{name: setting.value for name, setting in settings.items() if name in FIELDS})


class Layer(NamedTuple):
    source: Source
    origin: str
    """Where a user would look for it."""
    values: Mapping[str, Any]
    is_own: bool = False
    """Whether it is the model's own file, whose token ids every system takes."""
    unimplemented: tuple[str, ...] = ()
    """Its keys that only transformers would act on."""
    faults: tuple[tuple[str, str], ...] = ()
    """Each setting whose value is bad, with what is wrong. Only a request that would use it fails."""

    def only_token_ids(self) -> "Layer":
        ids = {name: value for name, value in self.values.items() if name in TOKEN_FIELDS}
        return self._replace(values=ids, faults=())

    gguf_file: str = ""
    """Its name, if the values come from one and not from the usual JSON file."""


class RolloutDefaults(NamedTuple):
    """Rollout mode, and the length that the engine's set-up gives. None is the rest of the context."""

    has_length: bool
    max_tokens: int | None


@dataclass(frozen=True)
class Defaults:
    """All that an engine knows of a request before it arrives."""

    vocab_size: int
    has_encoder: bool = False
    inherited: Sequence[Layer] = ()
    """The override and model layers, highest first."""
    switched_off: Sequence[Layer] = ()
    """The model's own file, where the engine's `generation_config` has set it aside. Its token ids still apply."""
    system: str = "samewise"
    logprobs_mode: str = "raw_logprobs"
    notices: Sequence[Notice] = ()
    """For every output."""
    rollout: RolloutDefaults | None = None
    for_speech: bool = False

    def without_faults(self) -> "Defaults":
        """As if the model's files lacked their bad values, for a look at the defaults that is no request."""
        return replace(self, inherited=[layer._replace(faults=()) for layer in self.inherited])

    def below(self, *, inherits: bool, use: Use) -> list[Layer]:
        if inherits:
            layers = [*self.inherited]
        else:
            layers = [layer.only_token_ids() for layer in self.inherited if layer.source == "model"]
        layers += [layer.only_token_ids() for layer in self.switched_off]
        built_in = {name: field.default for name, field in FIELDS.items()}
        built_in["logprobs_mode"] = self.logprobs_mode
        if self.rollout:
            built_in |= {"do_sample": True, "max_tokens": self.rollout.max_tokens}
            return [*layers, Layer("default", "rollout mode", built_in)]
        built_in |= SYSTEMS[self.system].get(use, SYSTEMS[self.system]["text"])
        if self.for_speech:
            # A fixed seed, so that a window which falls back on sampling gets the same text on every run.
            built_in |= {name: field.default for name, field in SPEECH_FIELDS.items()} | {"max_tokens": None, "seed": 0}
        return [*layers, Layer("default", f"{self.system}'s defaults", built_in)]
