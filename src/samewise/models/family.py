from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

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


def check_activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise ValueError(f"the activation must be one of {', '.join(ACTIVATIONS)}")
    return name


ActivationName = Annotated[str, AfterValidator(check_activation)]
Size = Annotated[int, Field(gt=0, le=1 << 24)]
Count = Annotated[int, Field(gt=0, le=4096)]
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

    @classmethod
    def unsupported(cls, config: Mapping[str, Any]) -> str | None:
        """A key whose value transformers can run, and this file cannot."""
        return None

    @property
    @abstractmethod
    def dims(self) -> ModelDims: ...

    def encode(self, ops: Ops[T]) -> None:
        raise TypeError(f"{type(self).__name__} has no encoder")

    @abstractmethod
    def decode(self, ops: Ops[T]) -> T: ...

    @abstractmethod
    def logits(self, ops: Ops[T], hidden: T) -> T: ...
