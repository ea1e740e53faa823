from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from samewise.models.ops import Activation, ModelDims, Ops, T

ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function", "dense_act_fn")


def check_activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise ValueError(f"the activation must be one of {', '.join(ACTIVATIONS)}")
    return name


ActivationName = Annotated[str, AfterValidator(check_activation)]
Size = Annotated[int, Field(gt=0, le=1 << 24)]
Count = Annotated[int, Field(gt=0, le=4096)]
Positive = Annotated[float, Field(gt=1e-6, lt=1e15)]
Epsilon = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Family(BaseModel):
    """A `samewise.models.ops.Model`. Its fields are those of config.json, with transformers' defaults."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    tensor_prefix: ClassVar[str] = ""
    """What a checkpoint's names may or may not start with."""
    default_tokenizer: ClassVar[str | None] = None
    """transformers' tokenizer class, where the model's files name none."""
    insists_on_tokenizer: ClassVar[bool] = False
    """Whether transformers takes that class whatever the files name."""
    aliases: ClassVar[dict[str, str]] = {}
    """Other keys that transformers takes for a field, and prefers to it."""

    @classmethod
    def unsupported(cls, config: Mapping[str, Any]) -> str | None:
        """A key whose value transformers can run, and this file cannot."""
        odd = [key for key in _ACTIVATION_KEYS if isinstance(config.get(key), str) and config[key] not in ACTIVATIONS]
        odd = [key for key in odd if key in cls._keys()]
        odd += ["is_causal"] * (config.get("is_causal") is False)
        odd += ["per_layer_config"] * bool(config.get("per_layer_config"))
        return next(iter(odd), None)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls.model_validate({**config, **{own: config[key] for key, own in cls.aliases.items() if key in config}})

    @classmethod
    def _keys(cls) -> list[object]:
        return [field.validation_alias or name for name, field in cls.model_fields.items()]

    def unsupported_length(self, length: int) -> str | None:
        """What transformers does to a sequence of this length, and this file cannot."""
        return None

    @property
    @abstractmethod
    def dims(self) -> ModelDims: ...

    @property
    @abstractmethod
    def embedding_ties(self) -> tuple[str, ...]: ...

    def encode(self, ops: Ops[T]) -> None:
        raise TypeError(f"{type(self).__name__} has no encoder")

    @abstractmethod
    def decode(self, ops: Ops[T]) -> T: ...

    @abstractmethod
    def logits(self, ops: Ops[T], hidden: T) -> T: ...
