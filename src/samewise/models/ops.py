"""The seam between a model and a backend: the fused operations that a family's file is written against.

A model is straight-line code over opaque handles, one row per token. It names its weights and never sees a value or a
row count, so a backend may record it once and replay it for every step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

T = TypeVar("T")

Activation = Literal["relu", "gelu", "gelu_tanh", "silu", "sigmoid"]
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
    is_exact: bool = False
    """Never quantized, as befits a router."""
    taps: int = 0
    """A convolution is stored as [outputs, channels, taps], and its inputs are those of `stack_taps`."""

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if self.taps:
            return self.outputs, self.inputs // self.taps, self.taps
        return (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)


@dataclass(frozen=True)
class TensorSpec:
    """A small tensor, under its whole name."""

    name: str
    shape: tuple[int, ...]
    is_trained: bool = True


@dataclass(frozen=True)
class ExpertsSpec:
    """Gated feed-forward blocks, of which each row takes `top_k`, weighted by the softmax of its router's logits."""

    name: str
    count: int
    width: int
    inner: int
    activation: Activation
    top_k: int
    normalizes: bool
    """Whether the chosen ones' shares are made to add up to 1."""

    def layers(self, expert: int) -> tuple[LinearSpec, LinearSpec, LinearSpec]:
        gate, up = (LinearSpec(f"{self.name}.{expert}.{part}_proj", self.width, self.inner) for part in ("gate", "up"))
        return gate, up, LinearSpec(f"{self.name}.{expert}.down_proj", self.inner, self.width)


@dataclass(frozen=True)
class DeltaSpec:
    """A gated delta net's own weights. csrc/kernels/delta_net.h has the arithmetic."""

    convolution: TensorSpec
    step_bias: TensorSpec
    log_rate: TensorSpec
    activation: Activation


class Blanks(NamedTuple):
    tokens: tuple[int, ...]
    read_as: int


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
    long_frequencies: tuple[float, ...]
    """For all the tokens of a sequence that is longer than the model's `rope_switch`."""
    scales: tuple[float, ...] = (1.0,)
    """Of the cosines and sines: one for each `period` of positions, and the last for all later ones."""
    period: int = 1


@dataclass(frozen=True)
class BlockKeys(Generic[T]):
    """A key and a value for each block of a source, in its first rows, which all its queries also attend to."""

    keys: T
    values: T
    block: int
    bias: RelativeBias
    """By the distance in blocks."""


class KVLayer(NamedTuple):
    heads: int
    head_dim: int
    window: int | None = None
    """How many keys a query sees, its own included."""


class DeltaDims(NamedTuple):
    """Of all a model's gated delta nets."""

    layers: int = 0
    key_heads: int = 1
    value_heads: int = 1
    key_dim: int = 1
    value_dim: int = 1
    taps: int = 1

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class FeatureDims(NamedTuple):
    """Of every source, for an encoder that reads numbers in place of tokens."""

    rows: int
    width: int


@dataclass(frozen=True)
class ModelDims:
    """What the engine and a backend must know of a model."""

    vocab_size: int
    kv_layers: tuple[KVLayer, ...]
    """The decoder's layers that write keys and values to the cache. The operations number them from 0."""
    max_positions: int
    """The most tokens in a sequence. An encoder that reads tokens takes as many."""
    has_fixed_positions: bool = True
    has_encoder: bool = False
    features: FeatureDims | None = None
    delta: DeltaDims = DeltaDims()  # noqa: RUF009 (it is a tuple)
    rope_switch: int = 0
    """A sequence that outgrows this is read again, with the long frequencies. 0 is never."""


class Ops(Protocol[T]):
    def embed(self, table: LinearSpec, *, scale: float = 1.0, blanks: Blanks | None = None) -> T:
        """Looks up each row's token."""
        ...

    def features(self, width: int) -> T:
        """The rows of a source that has them."""
        ...

    def stack_taps(self, *taps: tuple[T, int]) -> T:
        """What a convolution reads, channel by channel: of each value, the row that is so far on in the same source.

        Beyond the source's ends there are zeros.
        """
        ...

    def add_positions(self, x: T, table: LinearSpec, *, offset: int = 0, padding: Padding | None = None) -> T: ...

    def add(self, x: T, y: T) -> T: ...

    def scale(self, x: T, by: float | TensorSpec) -> T: ...

    def gate(self, x: T, gates: T, activation: Activation) -> T:
        """x * activation(gates)"""
        ...

    def soft_cap(self, x: T, cap: float) -> T:
        """cap * tanh(x / cap)"""
        ...

    def rms_norm(
        self, x: T, name: str | None, epsilon: float, *, scale: float = 1.0, heads: int = 1, plus: float = 0.0
    ) -> T:
        """Each of `heads` equal parts on its own, times the weight and `plus` together. It may have no weight."""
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

    def experts(self, x: T, router_logits: T, experts: ExpertsSpec) -> T: ...

    def split(self, x: T, widths: Sequence[int], *, heads: int = 1) -> Sequence[T]:
        """A row has a part of each width for its first head, then for its second, and so on."""
        ...

    def rope_angles(self, rotary: Rotary) -> T:
        """Each row's cosines and sines, for `rope`."""
        ...

    def rope(self, x: T, angles: T, head_dim: int) -> T:
        """It turns as much of the start of each head as there are angles for."""
        ...

    def write_cache(self, layer: int, keys: T, values: T) -> None:
        """In `decode`, for `paged_attention`. In `encode`, for that decoder layer's `cross_attention`."""
        ...

    def encoder_attention(
        self,
        queries: T,
        keys: T,
        values: T,
        *,
        heads: int,
        scale: float,
        bias: RelativeBias | None = None,
        cap: float | None = None,
        window: int | None = None,
        global_keys: BlockKeys[T] | None = None,
    ) -> T:
        """A query sees the keys that are less than `window` away. `cap` is a soft cap on the scores."""
        ...

    def block_sums(self, x: T, block: int) -> T:
        """In a source's first rows, the sum of each whole block of its rows. The last takes what is left over."""
        ...

    def paged_attention(
        self, queries: T, layer: int, *, scale: float, bias: RelativeBias | None = None, cap: float | None = None
    ) -> T: ...

    def cross_attention(self, queries: T, layer: int, *, scale: float, cap: float | None = None) -> T: ...

    def delta_net(self, mixed: T, strengths: T, steps: T, layer: int, spec: DeltaSpec) -> T:
        """`mixed` has the queries, keys and values, and the next two a number for each head of values."""
        ...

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
