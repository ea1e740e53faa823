import enum
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from samewise.backends.runner import SampleRequests, StepPlan

_Floats = NDArray[np.float32]

PAGE_TOKENS: int

def instruction_sets() -> list[str]: ...

class Storage(enum.Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2
    int8 = 3
    int4 = 4
    grouped = 5

class Codes(enum.Enum):
    bits4 = 0
    bits5 = 1
    bits6 = 2
    bits8 = 3
    table4 = 4
    fp8 = 5

class Scales(enum.Enum):
    halves = 0
    nested = 1
    nested_with_minimums = 2
    floats = 3

class Grouping:
    def __init__(self, codes: Codes, scales: Scales, row_groups: Sequence[int], rounds_activations: bool) -> None: ...

class Activation(enum.Enum):
    none = 0
    relu = 1
    gelu = 2
    gelu_tanh = 3
    silu = 4
    sigmoid = 5

class Keys(enum.Enum):
    own = 0
    source = 1

class Device:
    def __init__(self, instruction_set: str, threads: int) -> None: ...
    def narrowest_storage(self, values: _Floats) -> Storage: ...

class Matrix:
    @overload
    def __init__(self, device: Device, outputs: int, k: int, storage: Storage, gated: bool) -> None: ...
    @overload
    def __init__(self, device: Device, outputs: int, grouping: Grouping, gated: bool) -> None: ...
    @property
    def storage(self) -> Storage: ...
    @property
    def bytes(self) -> int: ...
    @property
    def size(self) -> int: ...
    def fill(self, parts: list[tuple[NDArray[Any], Storage]]) -> None: ...
    def fill_codes(self, first: int, codes: NDArray[np.uint8], planes: Sequence[NDArray[Any]]) -> None: ...
    def rounded(self, storage: Storage) -> Matrix: ...
    def unpack(self, first: int, out: _Floats) -> None: ...

class LowRank:
    def __init__(self, outputs: int, k: int, gated: bool, layers: Sequence[tuple[int, _Floats, _Floats]]) -> None:
        """For each layer: its first output, its down matrix and its up matrix."""

class Lora:
    def __init__(self, slots: Sequence[LowRank | None]) -> None: ...

class DeltaShape:
    def __init__(self, *sizes: int) -> None: ...

class Scoring:
    def __init__(self, scale: float, cap: float, bias: _Floats | None) -> None: ...

class GlobalKeys:
    def __init__(self, keys: int, values: int, block: int, bias: _Floats, /) -> None: ...

class Experts:
    def __init__(
        self, matrices: Sequence[tuple[Matrix, Matrix]], activation: Activation, top_k: int, normalizes: bool
    ) -> None: ...

class PageLayout:
    def __init__(
        self, layers: Sequence[tuple[int, int, int]], windows: Sequence[int], is_half: bool, delta: DeltaShape
    ) -> None: ...
    @property
    def state_pages(self) -> int: ...
    @property
    def page_bytes(self) -> int: ...

class Graph:
    def __init__(self, device: Device, layout: PageLayout, name: str) -> None: ...
    def width(self, value: int, /) -> int: ...
    def input(self, width: int, /) -> int: ...
    def embed(self, table: Matrix, scale: float, slot: int = -1, blanks: Sequence[int] = (), blank: int = 0) -> int: ...
    def add_positions(self, x: int, table: Matrix, offset: int, padding: int, skips_padding: bool, /) -> int: ...
    def add(self, x: int, y: int, /) -> int: ...
    def gate(self, x: int, gates: int, activation: Activation, /) -> int: ...
    def scale(self, x: int, factor: float, /) -> int: ...
    def soft_cap(self, x: int, cap: float, /) -> int: ...
    def gather(self, x: int, order: Sequence[int], /) -> int: ...
    def norm(
        self, x: int, weight: _Floats, bias: _Floats | None, epsilon: float, centred: bool, scale: float
    ) -> int: ...
    def linear(
        self, x: int, matrix: Matrix, bias: _Floats | None, activation: Activation, residual: int | None, slot: int = -1
    ) -> int: ...
    def slice(self, x: int, column: int, width: int, /) -> int: ...
    def experts(self, x: int, router_logits: int, experts: Experts, /) -> int: ...
    def rope_angles(self, frequencies: _Floats, long_frequencies: _Floats, scales: _Floats, period: int, /) -> int: ...
    def rope(self, x: int, angles: int, head_dim: int, /) -> int: ...
    def write_cache(self, layer: int, keys: int, values: int, /) -> None: ...
    def paged_attention(self, queries: int, layer: int, keys: Keys, scoring: Scoring, /) -> int: ...
    def encoder_attention(
        self,
        queries: int,
        keys: int,
        values: int,
        heads: int,
        scoring: Scoring,
        window: int,
        globals: GlobalKeys | None,
    ) -> int: ...
    def block_sums(self, x: int, block: int, /) -> int: ...
    def stack_taps(self, taps: Sequence[tuple[int, int]], /) -> int: ...
    def delta_net(
        self,
        mixed: int,
        strengths: int,
        steps: int,
        layer: int,
        convolution: _Floats,
        step_bias: _Floats,
        log_rate: _Floats,
        activation: Activation,
        /,
    ) -> int: ...
    def observe(self, x: int, observer: Callable[[bytes], None]) -> None: ...
    def work(self) -> tuple[float, float]:
        """In a matmul's multiply-adds: for each row, and for each key that a row attends to."""

    def finish(self, result: int | None) -> None: ...

class Executor:
    def __init__(self, encoder: Graph | None, decoder: Graph, head: Graph, num_pages: int, screens: bool) -> None: ...
    def with_graphs(self, decoder: Graph, head: Graph) -> Executor: ...
    @property
    def num_screened(self) -> int: ...
    def execute(self, plan: StepPlan) -> list[SampleResult]: ...

class SourceEncoding:
    def __init__(
        self,
        executor: Executor,
        tokens: list[int],
        pages: list[int],
        lora: Lora | None = None,
        features: _Floats | None = None,
    ) -> None: ...
    def advance(self, end: int) -> None: ...

class LogprobsMode(enum.Enum):
    raw_logprobs = 0
    temperature_logprobs = 1
    processed_logprobs = 2
    untempered_logprobs = 3

class SamplerParams:
    def __init__(self, **members: object) -> None:
        """Takes the members of SamplerParams in csrc/sampler/types.h."""

    def members(self) -> dict[str, Any]: ...
    @property
    def alignment_heads(self) -> list[tuple[int, int]]: ...

class Candidate:
    token: int
    logprob: float
    rank: int
    beam_score: float
    sort_key: float
    def __init__(self, token: int, logprob: float, rank: int, beam_score: float = 0, sort_key: float = 0) -> None: ...

class SampleFailure(enum.Enum):
    none = 0
    not_finite = 1
    all_masked = 2

class SampleResult:
    failure: SampleFailure
    lifts_bans: bool
    candidates: list[Candidate]
    top_logprobs: list[Candidate]
    logits: _Floats
    attention: _Floats
    def __init__(
        self, failure: SampleFailure, candidates: list[Candidate], top_logprobs: list[Candidate], /
    ) -> None: ...

def top_candidates(results: Sequence[SampleResult], count: int) -> list[tuple[int, Candidate]]:
    """Over all the results, by sort_key, each with its result's index. Ties go to the earlier."""

def sample(
    device: Device,
    logits: _Floats,
    requests: SampleRequests,
    first: int,
    rows: list[int],
    processed: _Floats | None = None,
) -> list[SampleResult]:
    """Answers the requests from `first` on, one for each of `rows`, which index `logits` in place of their own.

    `processed` has a row for each, which replaces what `score_tokens` gives.
    """

def score_tokens(device: Device, logits: _Floats, requests: SampleRequests, rows: list[int], out: _Floats) -> None:
    """Writes a row for each request: its scores after the rules, and before the temperature."""

class LogMel:
    def __init__(self, frame_length: int, hop: int, filters: _Floats) -> None: ...
    def frames_in(self, samples: int) -> int: ...
    def run(self, samples: _Floats, out: _Floats) -> None: ...

def align_tokens(attention: _Floats, filter_width: int) -> list[int]:
    """`attention` is [tokens, heads, positions]. Returns the position at which each token begins."""

class Peaks:
    bytes: float
    multiply_adds: float
    integer_multiply_adds: float

class Cost:
    calls: int
    seconds: float
    busy_seconds: float
    bytes: float
    multiply_adds: float
    integer_multiply_adds: float

def start_profiler(device: Device, /) -> None: ...
def stop_profiler(device: Device, /) -> dict[str, Cost]: ...
def measure_peaks(device: Device, /) -> Peaks: ...
