"""The seam between the engine and a backend: a `StepPlan` goes down, and a few candidate tokens come back.

A plan is flat typed arrays, so that it reaches C++ or a GPU without a walk over Python objects. The structs in
csrc/graph/step_plan.h have the same names, and the bindings read each field by its name.
"""

from array import array
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from itertools import count, islice
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from samewise._native import PAGE_TOKENS, SampleResult, SamplerParams

NO_PAGE = -1


def pages_for(tokens: int) -> int:
    """For one group of layers."""
    return -(-tokens // PAGE_TOKENS)


def first_block_seen(position: int, window: int) -> int:
    """A block is 16 tokens. A window of 0 is none."""
    return max(position + 1 - window, 0) // PAGE_TOKENS if window else 0


def placeholder(index: int) -> int:
    """Stands in a plan for the token that the last step's sample request with this index chooses. It is negative."""
    return ~index


class CacheLayout(NamedTuple):
    """What a sequence keeps in the pool of pages."""

    windows: tuple[int, ...] = (0,)
    """Each 16 tokens take a page for every group of layers. These are the groups' windows, or 0 for none."""
    state_pages: int = 0
    """How many its recurrent state takes."""
    rope_switch: int = 0
    """A sequence that outgrows this must be read again, as a long one. 0 is never."""


class Ragged:
    """Lists of integers, back to back. List i is `values[offsets[i] : offsets[i + 1]]`."""

    __slots__ = ("offsets", "values")

    def __init__(self) -> None:
        self.values, self.offsets = array("i"), array("i", [0])

    def append(self, values: list[int]) -> None:
        self.values.fromlist(values)
        self.offsets.append(len(self.values))

    def __getitem__(self, index: int) -> list[int]:
        return self.values[self.offsets[index] : self.offsets[index + 1]].tolist()


class Source(NamedTuple):
    """An encoder's input: tokens, or else a row of float32 features for each position."""

    tokens: list[int]
    features: NDArray[np.float32] | None = None

    @property
    def length(self) -> int:
        return len(self.tokens if self.features is None else self.features)

    @property
    def row_tokens(self) -> list[int]:
        """A plan counts its rows by their tokens, so features get zeros."""
        return self.tokens or [0] * self.length

    def digest(self) -> bytes:
        return blake2b(
            array("i", self.tokens) if self.features is None else self.features.data, digest_size=16
        ).digest()


class EncodedSource(NamedTuple):
    """Where the keys and values of an encoder's input are, for cross-attention to read."""

    id: int
    length: int
    pages: list[int]


class PartialEncoding(Protocol):
    """A source that is encoded over several steps. Dropping it frees its memory."""

    def advance(self, end: int) -> None:
        """Until `end` of its tokens' worth of work is done. Only at its length are its pages filled."""
        ...


class LoraTargets(NamedTuple):
    """The layers that a request's adapter may change."""

    prefix: str
    """What the names in an adapter may start with, and these lack."""
    ties: Sequence[str]
    """The model's `embedding_ties`."""
    shapes: Mapping[str, tuple[int, int]]
    """Each layer's outputs and inputs. An embedding has an input for each token."""


class LowRankPair(NamedTuple):
    """Two float32 arrays, which add `up @ down` to a layer's weights."""

    down: Any
    up: Any


LoraWeights = Mapping[str, LowRankPair]
PackedLora = Any
"""An adapter in the form of the runner that packed it."""


class StepCosts(NamedTuple):
    """What each part of a step costs, if a decoder token's matmuls cost 1. The defaults suit a mid-sized model."""

    logits: float = 0.3
    key: float = 1 / 4096
    """For a decoder's token to attend to one, its own or the source's."""
    source_token: float = 1.0
    source_key: float = 1 / 4096


class Spans:
    """The tokens of one forward pass. A span is consecutive tokens of one sequence, and has an entry in each field."""

    def __init__(self) -> None:
        self.sequence_ids = array("q")
        self.starts = array("i")
        """The position of a span's first token in its sequence."""
        self.tokens = Ragged()
        self.pages = Ragged()
        """The page table of the whole sequence: each group's page for the first 16 tokens, then for the next."""
        self.states = Ragged()
        """The pages of the recurrent state before the span, unless it starts at 0, and after its last few tokens."""
        self.are_long = array("i")
        self.loras: list[PackedLora | None] = []
        self.features: list[NDArray[np.float32]] = []
        """Empty, except in an encoder that reads them."""
        # What each span attends to across. These stay empty, except in the decoder of an encoder-decoder.
        self.source_ids, self.source_lengths, self.source_pages = array("q"), array("i"), Ragged()

    def add(
        self,
        sequence_id: int,
        start: int,
        tokens: list[int],
        pages: list[int],
        source: EncodedSource | None = None,
        lora: PackedLora | None = None,
        states: list[int] | None = None,
        is_long: bool = False,
    ) -> None:
        self.sequence_ids.append(sequence_id)
        self.starts.append(start)
        self.tokens.append(tokens)
        self.pages.append(pages)
        self.states.append(states or [])
        self.are_long.append(is_long)
        self.loras.append(lora)
        if source:
            self.source_ids.append(source.id)
            self.source_lengths.append(source.length)
            self.source_pages.append(source.pages)

    def add_source(self, source: Source, encoded: EncodedSource, lora: PackedLora | None = None) -> None:
        self.add(encoded.id, 0, source.row_tokens, encoded.pages, lora=lora)
        if source.features is not None:
            self.features.append(source.features)

    def __len__(self) -> int:
        return len(self.starts)


class SampleRequests:
    """The tokens to choose or score. Each request has an entry in each field, and gets one `SampleResult`."""

    def __init__(self) -> None:
        self.rows = array("i")
        """Whose logits it reads: an index into the decoder's tokens of this step. They never decrease."""
        self.params: list[SamplerParams] = []
        self.outputs = Ragged()
        """The sequence's tokens after the prompt, for the penalties and the bans."""
        self.noise_streams = array("i")
        """The sample's index or the beam's rank, which keys the noise together with the seed."""
        self.beam_scores = array("f")
        """The sum of a beam's scores so far."""
        self.masks: list[bytes] = []
        """A bit for each token that a grammar allows. Empty allows all."""
        self.targets = array("i")
        """A given token to score in place of a choice, or -1."""

    def add(
        self,
        row: int,
        params: SamplerParams,
        output: list[int],
        noise_stream: int = 0,
        beam_score: float = 0.0,
        mask: bytes = b"",
        target: int = -1,
    ) -> None:
        self.rows.append(row)
        self.params.append(params)
        self.outputs.append(output)
        self.noise_streams.append(noise_stream)
        self.beam_scores.append(beam_score)
        self.masks.append(mask)
        self.targets.append(target)

    def truncate(self, count: int) -> None:
        """Keeps the first requests, even after an `add` that failed halfway."""
        for field in (self.rows, self.params, self.noise_streams, self.beam_scores, self.masks, self.targets):
            del field[count:]
        del self.outputs.offsets[count + 1 :]
        del self.outputs.values[self.outputs.offsets[-1] :]

    def __len__(self) -> int:
        return len(self.rows)


class StepPlan:
    """One step's work, done in the order of these fields.

    Within a layer every span's keys are written before any span attends, so a span may read a page that another fills.
    """

    def __init__(self) -> None:
        self.forks: list[tuple[int, int]] = []
        """(parent, child) ids: a new sequence that starts with all that its parent has seen. Only if not paged."""
        self.released: list[int] = []
        """Sequences and sources that will not come again. After a failed step one may be unknown. Only if not paged."""
        self.copy_from, self.copy_to = array("i"), array("i")
        """Shared pages that a sequence is about to write to, and its own copies of them."""
        self.encoder = Spans()
        """Whole sources. Their pages take the keys and values of cross-attention."""
        self.decoder = Spans()
        self.samples = SampleRequests()
        self.source_chunks: list[tuple[PartialEncoding, int]] = []
        """Long sources, and how far to advance each. No span of this step reads their pages."""


def plan_for_one(layout: CacheLayout, tokens: list[int], source: Source | None = None) -> tuple[StepPlan, int]:
    """A whole sequence on the first pages of an empty cache, for a trial or a trace, and how many those are."""
    plan, encoded, numbers = StepPlan(), None, count()

    def pages(length: int) -> list[int]:
        return list(islice(numbers, pages_for(length) * len(layout.windows)))

    if source:
        encoded = EncodedSource(-2, source.length, pages(source.length))
        plan.encoder.add_source(source, encoded)
    state, is_long = list(islice(numbers, layout.state_pages)), 0 < layout.rope_switch < len(tokens)
    plan.decoder.add(-1, 0, tokens, pages(len(tokens)), encoded, None, state, is_long)
    return plan, next(numbers)


class SelfDraft(Protocol):
    """A cheaper copy of a runner's model, over the same pages. It is made only when it is wanted."""

    def prepare(self) -> bool:
        """Call it in each step that would use it. Does a share of the making, and says whether it is ready."""
        ...

    def execute(self, plan: StepPlan) -> list[SampleResult]: ...


class DraftModel(NamedTuple):
    runner: "Runner"
    vocab_size: int
    max_positions: int


class Runner(Protocol):
    """Runs a model's forward passes and the sampler."""

    paged: bool
    """If not, it holds the caches itself, by sequence id, and gets no prefix hits or chunked prefills."""
    layout: CacheLayout
    num_pages: int
    """How many pages' worth of tokens it may hold."""
    max_idle_pages: int
    """How many of them may stay filled only for the prefix cache."""
    memory_bound_tokens: int
    """A step with this many tokens takes hardly longer than with one, and gives each the same bits. 0 if not."""
    costs: StepCosts
    is_on_gpu: bool

    @property
    def self_draft(self) -> SelfDraft | None:
        """An update of the weights replaces it."""
        ...

    @property
    def draft_model(self) -> DraftModel | None: ...

    @property
    def lora_targets(self) -> LoraTargets: ...

    def pack_lora(self, weights: LoraWeights) -> PackedLora:
        """Any thread may call it, while steps run. The result outlasts updates and sleeps."""
        ...

    def execute(self, plan: StepPlan) -> list[SampleResult]: ...

    def begin_source(self, source: Source, pages: list[int], lora: PackedLora | None) -> PartialEncoding | None:
        """It does no work yet. None if this runner can only encode a source whole."""
        ...

    def check_weights(self, weights: Mapping[str, Any]) -> None:
        """Raises what `update_weights` would, on account of the names and shapes. It changes nothing."""
        ...

    def update_weights(self, weights: Mapping[str, Any]) -> None:
        """Takes all of these arrays, or none, asleep or awake. After a sleep that discards, none may be missing."""
        ...

    def sleep(self, *, discards: bool) -> None:
        """Gives back the cache's memory, and either moves the weights off a GPU or discards them."""
        ...

    def wake(self) -> None:
        """Only with weights."""
        ...


class SubmittedStep(Protocol):
    """A step that the device may still be working on."""

    @property
    def has_tokens_on_device(self) -> bool:
        """Whether the next plan may have placeholders for its tokens."""
        ...

    def collect(self) -> list[SampleResult]:
        """Waits for the device."""
        ...


@runtime_checkable
class AsyncRunner(Protocol):
    def submit(self, plan: StepPlan) -> SubmittedStep:
        """As `execute`, but it does not wait. Steps run in the order in which they are submitted."""
        ...
