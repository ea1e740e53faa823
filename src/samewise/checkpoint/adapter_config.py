"""A PEFT adapter_config.json: which of its keys change the arithmetic, and PEFT's rules for naming a module."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from samewise.checkpoint.files import ModelFiles
from samewise.errors import LoadError, brief

CONFIG = "adapter_config.json"
MERGE_IT = "Call merge_and_unload(), and save the whole model."

REFUSED_KEYS = {
    "layer_replication": f"It repeats layers, which samewise does not. {MERGE_IT}",
    "alora_invocation_tokens": "It acts on only some tokens, so it cannot be merged. Run it with PEFT.",
    "arrow_config": "It chooses among adapters for each token, so it cannot be merged. Run it with PEFT.",
    "use_qalora": "It is for a quantized base, which samewise does not read. Run it with PEFT.",
    "use_bdlora": f"samewise does not merge block-diagonal matrices. {MERGE_IT}",
    "kasa_config": f"It changes the base's weights by a decomposition that it does not store. {MERGE_IT}",
    "megatron_config": f"samewise does not merge Megatron's layers. {MERGE_IT}",
}
IDLE_KEYS = (
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "runtime_config", "lora_dropout"),
    # The tensors show these: trained biases are stored, and each layer says which way it is stored.
    *("bias", "fan_in_fan_out"),
    # These shape the training, or go with a key or a start that is refused.
    *("init_lora_weights", "init_weights", "velora_config", "monteclora_config", "eva_config", "loftq_config"),
    *("corda_config", "astra_config", "lora_ga_config", "megatron_core", "qalora_group_size"),
)
# The other starts take a part out of the base's weights, by a decomposition whose bits vary between machines.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_TYING_NAMES = ["embed_tokens", "lm_head"]

_Value = TypeVar("_Value")
_Rank = Annotated[int, Field(gt=0)]
_Alpha = Annotated[float, Field(gt=-1e15, lt=1e15)]
_Tokens = list[Annotated[int, Field(lt=1 << 24)]]


class AdapterConfig(BaseModel):
    """A module is named as in transformers' model, without PEFT's prefix."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    base_model_name_or_path: str = ""
    revision: str | None = None
    r: _Rank = 8
    rank_pattern: dict[str, _Rank] = {}
    lora_alpha: _Alpha = 8
    alpha_pattern: dict[str, _Alpha] = {}
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []
    layers_pattern: list[str] | str = []
    target_parameters: list[str] = []
    modules_to_save: list[str] = []
    trainable_token_indices: _Tokens | dict[str, _Tokens] = []
    ensure_weight_tying: bool = False
    unknown_keys: list[str] = []

    def rank(self, target: str) -> int:
        return _by_pattern(self.rank_pattern, target, self.r)

    def alpha(self, target: str) -> float:
        return _by_pattern(self.alpha_pattern, target, self.lora_alpha)

    def targets(self, module: str) -> bool:
        if _selects(self.exclude_modules, module):
            return False
        if self.target_modules is None or self.target_modules == "all-linear" or module in self._listed_targets():
            return True
        return _selects(self.target_modules, module) and self._is_in_chosen_layer(module)

    def ties_targets(self) -> bool:
        """Whether PEFT adds the layers tied to the embedding to the targets. It does not know the name `shared`."""
        if not self.ensure_weight_tying:
            return False
        if isinstance(self.target_modules, str):
            return any(_selects(self.target_modules, name) for name in _TYING_NAMES)
        return any(_selects(_TYING_NAMES, target) for target in self._listed_targets())

    def targets_parameter(self, name: str) -> bool:
        return _selects(self.target_parameters, name)

    def saves_copy_of(self, name: str) -> bool:
        """Whether the tensor lies in a module that was trained whole, which unties it."""
        return any(f".{module}." in f".{name}" for module in self.modules_to_save)

    def tokens_of(self, module: str) -> list[int] | None:
        if isinstance(indices := self.trainable_token_indices, list):
            return indices
        return next((tokens for key, tokens in indices.items() if _selects([key], module)), None)

    def all_tokens(self) -> list[int]:
        indices = self.trainable_token_indices
        return indices if isinstance(indices, list) else [token for tokens in indices.values() for token in tokens]

    def _listed_targets(self) -> list[str]:
        return self.target_modules if isinstance(self.target_modules, list) else []

    def _is_in_chosen_layer(self, module: str) -> bool:
        if self.layers_to_transform == []:
            return True
        patterns = [rf"(?:^|.*?\.){name}" for name in _as_list(self.layers_pattern or [])] or [r".*?\.[^.]*"]
        found = (re.match(rf"{pattern}\.(?P<layer>\d+)\.", module) for pattern in patterns)
        match = next(filter(None, found), None)
        return match is not None and int(match["layer"]) in _as_list(self.layers_to_transform)


def read_adapter_config(files: ModelFiles) -> AdapterConfig:
    if (content := files.read_json(CONFIG)) is None:
        raise files.missing(CONFIG)
    given = {key: value for key, value in content.items() if value is not None}
    if given.get("peft_type") == "TRAINABLE_TOKENS":
        given["trainable_token_indices"] = given.pop("token_indices", [])
    unknown = [key for key in given if given[key] and key not in (*AdapterConfig.model_fields, *IDLE_KEYS)]
    for key, reason in _refusals(given, unknown):
        raise LoadError(f"The adapter {files.name} has {key}={brief(content.get(key))}. {reason}")
    try:
        return AdapterConfig.model_validate(given | {"unknown_keys": unknown})
    except ValidationError as error:
        problem = error.errors()[0]
        raise unusable(files, f"{problem['loc'][0]} = {brief(problem['input'])}: {problem['msg']}") from error


def unusable(files: ModelFiles, reason: str) -> LoadError:
    return LoadError(f"The {CONFIG} of {files.name} cannot be used ({reason}). Use the one that was saved with it.")


def _refusals(given: Mapping[str, Any], unknown: Iterable[str]) -> Iterable[tuple[str, str]]:
    if given.get("peft_type") not in ("LORA", "TRAINABLE_TOKENS"):
        yield "peft_type", f"samewise merges only LoRA and trainable tokens. If PEFT can merge it: {MERGE_IT}"
    if str(given.get("init_lora_weights")).lower() not in _PLAIN_STARTS:
        yield "init_lora_weights", f"That start changes the base's weights too, and they are not stored. {MERGE_IT}"
    for key in unknown:
        # PEFT names its variants so. Trainers add keys of other shapes, which PEFT ignores.
        if key in REFUSED_KEYS or re.fullmatch(r"use_\w{1,60}|\w{1,60}_config", key):
            yield key, REFUSED_KEYS.get(key, f"samewise does not know that variant. {MERGE_IT}")


def _selects(names: list[str] | str, module: str) -> bool:
    """A text is a regular expression, and a list holds the ends of names."""
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    return f".{module}".endswith(tuple(f".{name}" for name in names))


def _by_pattern(values: Mapping[str, _Value], target: str, default: _Value) -> _Value:
    return next((value for key, value in values.items() if re.fullmatch(rf"(.*\.)?({key})", target)), default)


def _as_list(value: list[_Value] | _Value) -> list[_Value]:
    return value if isinstance(value, list) else [value]
