import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]

PAGE_TOKENS: int

def instruction_sets() -> list[str]: ...

class Storage(enum.Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2
    int8 = 3

class Activation(enum.Enum):
    none = 0
    relu = 1
    gelu = 2
    gelu_tanh = 3
    silu = 4

class Keys(enum.Enum):
    own = 0
    source = 1

class Device:
    def __init__(self, instruction_set: str, threads: int) -> None: ...
    def narrowest_storage(self, values: _Floats) -> Storage: ...

class Matrix:
    def __init__(self, device: Device, outputs: int, depth: int, storage: Storage, gated: bool) -> None: ...
    @property
    def storage(self) -> Storage: ...
    @property
    def bytes(self) -> int: ...
    def fill(self, parts: list[tuple[NDArray[Any], Storage]]) -> None: ...
    def unpack(self, first: int, out: _Floats) -> None: ...

class PageLayout:
    def __init__(self, layers: int, heads: int, head_dim: int, is_half: bool = False) -> None: ...
    @property
    def page_bytes(self) -> int: ...

class Program:
    def __init__(self, device: Device, layout: PageLayout, name: str) -> None: ...
    def width(self, value: int, /) -> int: ...
    def input(self, width: int, /) -> int: ...
    def embed(self, table: Matrix, scale: float, /) -> int: ...
    def add_positions(self, x: int, table: Matrix, offset: int, padding: int, skips_padding: bool, /) -> int: ...
    def add(self, x: int, y: int, /) -> int: ...
    def norm(
        self, x: int, weight: _Floats, bias: _Floats | None, epsilon: float, centred: bool, scale: float
    ) -> int: ...
    def linear(
        self, x: int, matrix: Matrix, bias: _Floats | None, activation: Activation, residual: int | None
    ) -> int: ...
    def slice(self, x: int, column: int, width: int, /) -> int: ...
    def angles(self, frequencies: _Floats, scale: float, /) -> int: ...
    def rotate(self, x: int, angles: int, /) -> int: ...
    def write_cache(self, layer: int, keys: int, values: int, /) -> None: ...
    def attend_cache(
        self, queries: int, layer: int, keys: Keys, scale: float, bias: _Floats | None, window: int
    ) -> int: ...
    def attend_within(
        self, queries: int, keys: int, values: int, heads: int, scale: float, bias: _Floats | None
    ) -> int: ...
    def observe(self, x: int, observer: Callable[[bytes], None]) -> None: ...
    def finish(self, result: int | None) -> None: ...

class Model:
    def __init__(self, encoder: Program | None, decoder: Program, head: Program, pages: int, screens: bool) -> None: ...
    @property
    def screened(self) -> int: ...
    def step(
        self, copies: list[tuple[int, int]], sources: list[Any], spans: list[Any], picks: list[Any]
    ) -> list[Choice]: ...

class LogprobsMode(enum.Enum):
    raw_logprobs = 0
    temperature_logprobs = 1
    processed_logprobs = 2

class Rules:
    def __init__(self, **rules: object) -> None:
        """Takes the members of csrc/selector/pick.h's Rules."""

class Candidate:
    token: int
    logprob: float
    rank: int
    sum: float
    key: float

class Failure(enum.Enum):
    none = 0
    not_finite = 1
    all_masked = 2

class Choice:
    failure: Failure
    chosen: list[Candidate]
    likeliest: list[Candidate]

def best_offers(choices: Sequence[Choice], count: int) -> list[tuple[int, Candidate]]:
    """Over all the choices, by key, each with its choice's index. Ties go to the earlier."""

def select(device: Device, logits: _Floats, picks: list[Any]) -> list[Choice]: ...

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

def start_meter(device: Device, /) -> None: ...
def stop_meter(device: Device, /) -> dict[str, Cost]: ...
def measure_peaks(device: Device, /) -> Peaks: ...
