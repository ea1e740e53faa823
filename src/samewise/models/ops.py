"""The seam between a model and a backend: the fused operations that a family's file is written against.

A model is straight-line code over opaque handles, one row per token. It names its weights and never sees a value or a
row count, so a backend may record it once and replay it for every step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

T = TypeVar("T")

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
Observer = Callable[[Any], None]

UNFIXED_CONTEXT = 4096
"""The default context of a model that has no table of positions."""


@dataclass(frozen=True)
class LinearSpec:
    """A linear layer or an embedding table, stored as `name`.weight with shape [outputs, inputs]."""

    name: str
    inputs: int
    outputs: int
    bias: bool = False
    transposed: bool = False
    """Stored as [inputs, outputs]."""
    tied: tuple[str, ...] = ()
    """The layers that stand in, in this order, when the checkpoint lacks `name`."""
    optional_bias: str | None = None
    """A bias stored under this name with shape [1, outputs], or not at all."""
    formula: Callable[[], Any] | None = None
    """Makes the weights, as a NumPy array, where the checkpoint lacks them. It must be hashable by its value."""


@dataclass(frozen=True)
class Padding:
    """A token that takes the position table's row of its own id, wherever it stands."""

    token: int
    is_skipped: bool
    """Whether the later tokens move up. Only for an encoder, which sees a sequence whole."""


@dataclass(frozen=True)
class RelativeBias:
    """A learned bias on attention's scores, stored as `name`.weight with shape [buckets, heads]."""

    name: str
    buckets: int
    heads: int
    bucket_by_distance: tuple[int, ...]
    """For each (key - query) from -reach to reach. Greater distances share the outermost buckets."""


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclass(frozen=True)
class ModelDims:
    """What the engine and a backend must know of a model."""

    vocab_size: int
    num_layers: int
    """Of the decoder."""
    num_kv_heads: int
    head_dim: int
    max_positions: int
    """The most tokens in a sequence. An encoder-decoder has that many on each side."""
    has_fixed_positions: bool = True
    has_encoder: bool = False


class Ops(Protocol[T]):
    def embed(self, table: LinearSpec, *, scale: float = 1.0) -> T:
        """Looks up each row's token."""
        ...

    def add_positions(self, x: T, table: LinearSpec, *, offset: int = 0, padding: Padding | None = None) -> T: ...

    def add(self, x: T, y: T) -> T: ...

    def rms_norm(self, x: T, name: str, epsilon: float, *, scale: float = 1.0, heads: int = 1, plus: float = 0.0) -> T:
        """Each of `heads` equal parts on its own, times the weight and `plus` together."""
        ...

    def layer_norm(self, x: T, name: str, epsilon: float) -> T: ...

    def linear(
        self,
        x: T,
        layer: LinearSpec,
        *,
        activation: Activation | None = None,
        up: LinearSpec | None = None,
        residual: T | None = None,
    ) -> T:
        """activation(layer(x)) * up(x) + residual"""
        ...

    def project(self, x: T, *layers: LinearSpec) -> Sequence[T]:
        """Each layer's output, from one product."""
        ...

    def split(self, x: T, parts: int) -> Sequence[T]: ...

    def rope_angles(self, rotary: Rotary) -> T:
        """Each row's cosines and sines, for `rope`."""
        ...

    def rope(self, x: T, angles: T) -> T: ...

    def write_cache(self, layer: int, keys: T, values: T) -> None:
        """In `decode`, for `paged_attention`. In `encode`, for that decoder layer's `cross_attention`."""
        ...

    def encoder_attention(
        self, queries: T, keys: T, values: T, *, heads: int, scale: float, bias: RelativeBias | None = None
    ) -> T: ...

    def paged_attention(
        self, queries: T, layer: int, *, scale: float, bias: RelativeBias | None = None, window: int | None = None
    ) -> T:
        """A window counts the query's own token."""
        ...

    def cross_attention(self, queries: T, layer: int, *, scale: float) -> T: ...

    def observe(self, x: T, observer: Observer) -> None:
        """For tracing: at each run, the observer gets a float32 NumPy copy of the value."""
        ...


class Model(Protocol):
    @property
    def tensor_prefix(self) -> str: ...

    @property
    def dims(self) -> ModelDims: ...

    @property
    def embedding_ties(self) -> tuple[str, ...]:
        """transformers' input embedding, and then the modules that it declares tied to that."""
        ...

    def encode(self, ops: Ops[T]) -> None:
        """Leaves the source's keys and values in the cache. Only for a model that has an encoder."""
        ...

    def decode(self, ops: Ops[T]) -> T: ...

    def logits(self, ops: Ops[T], hidden: T) -> T:
        """Runs on those rows of `decode`'s result that are to be scored."""
        ...
