"""Any arguments give a result or an exception. `make test-sanitizers` also shows that no access is out of bounds."""

from contextlib import suppress

import numpy as np
import pytest

from samewise import LLM, _native
from samewise._native import LogprobsMode, SamplerParams
from samewise.backends.runner import EncodedSource
from tests.support.engines import cache_bytes, inspect
from tests.support.mutations import FRACTIONS, NUMBERS, junk, mutated, rounds
from tests.support.plans import SampleRequest, Span, plan_of, sample

REFUSALS = (ValueError, TypeError, IndexError, OverflowError)
SOURCE, ENCODED = Span(0, 0, [5] * 17, [0, 1]), EncodedSource(0, 17, [0, 1])

PARAMS = {
    **{name: [5, 6, 5] for name in ("prompt", "source", "all_stop_token_ids", "forced_bos", "forced_eos")},
    **{name: [5, 7] for name in ("suppress_tokens", "begin_suppress_tokens", "allowed_token_ids")},
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "presence_penalty", "frequency_penalty"), 1.5),
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"), 0.5),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_tokens", "max_tokens"), 2),
    **dict.fromkeys(("seed", "top_k", "min_tokens_to_keep", "num_candidates", "logprobs"), 3),
    **dict.fromkeys(("do_sample", "renormalize_logits", "is_beam_search", "computes_logprobs"), True),
    "bad_words_ids": [[5, 6], [7]],
    "logit_bias": [[5, 2.0]],
    "sequence_bias": [[[5, 6], 2.0], [[7], -1.0]],
    "decay_start": 1,
    "decay_factor": 1.5,
    "top_h": 0.5,
    "first_timestamp": 7,
    "end_of_text": 5,
    "max_initial_timestamp": 1,
    "logprobs_mode": LogprobsMode.processed_logprobs,
}


def random_request(rng):
    params = {name: value for name, value in PARAMS.items() if rng.random() < 0.3}
    request = SampleRequest(
        0, SamplerParams(**mutated(rng, params) if rng.random() < 0.6 else params), [5, 6, 5][: rng.randrange(4)]
    )
    request = request._replace(mask=rng.randbytes(rng.choice([0, 0, 0, 1, 8, 64])))
    return changed(rng, request) if rng.random() < 0.3 else request


def changed(rng, entry):
    name = rng.choice([name for name in entry._fields if name not in ("source", "lora", "states")])
    return entry._replace(**{name: mutated(rng, getattr(entry, name))})


def spoil_an_array(rng, plan):
    """So that it no longer fits the others."""
    fields = [field for part in (plan.decoder, plan.encoder, plan.samples) for field in vars(part).values()]
    values = rng.choice([getattr(field, name, field) for field in fields for name in ("values", "offsets")])
    del values[rng.randrange(3) :]
    values.extend(rng.choices(NUMBERS, k=rng.randrange(2)))


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_the_sampler(instruction_set):
    device, answered = _native.Device(instruction_set, 2), 0
    for rng in rounds("select", 1500):
        logits = np.random.default_rng(rng.getrandbits(32)).normal(size=(1, rng.choice([1, 8, 17, 64, 500])))
        logits[0, rng.randrange(logits.size) :: 3] = rng.choice([0.0] * 8 + [3e38, -3e38, -np.inf, *FRACTIONS[-2:]])
        with suppress(*REFUSALS):
            for result in sample(device, logits.astype("f"), [random_request(rng), random_request(rng)]):
                assert all(0 <= each.token < logits.size for each in result.candidates + result.top_logprobs)
                answered += 1
    assert answered > 300


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}, {"quantization": "int4"}], ids=str)
@pytest.mark.parametrize("family", ["t5", "m2m_100", "gemma3_text"])
def test_steps(tiny, family, options):
    llm = LLM(tiny(family).name, kv_cache_memory_bytes=cache_bytes(tiny(family), 4), threads=2, **options)
    runner, answered = inspect(llm, lambda core: core.runner), 0
    has_encoder = llm.model_info.is_encoder_decoder
    for rng in rounds("step", 800):
        with suppress(*REFUSALS):
            span = Span(1, rng.choice([0, 15]), [5] * rng.choice([1, 3, 17]), [2, 3], ENCODED if has_encoder else None)
            decoder = [span] + [changed(rng, span)] * (rng.random() < 0.4)
            decoder += [span._replace(source=rng.choice([None, changed(rng, ENCODED)]))] * (rng.random() < 0.1)
            encoder = ([SOURCE] + [changed(rng, SOURCE)] * (rng.random() < 0.2)) * has_encoder
            plan = plan_of(
                [(2, 3)] + [(junk(rng, 0), 1)] * (rng.random() < 0.1), encoder, decoder, [random_request(rng)]
            )
            if rng.random() < 0.2:
                spoil_an_array(rng, plan)
            answered += len(runner.execute(plan))
    assert answered > 80


def test_graphs_of_any_operations():
    ran = 0
    for rng in rounds("graph", 2000):
        with suppress(*REFUSALS):
            Builder(rng).run()
            ran += 1
    assert ran > 300


class Builder:
    """Most arguments fit, so that many graphs get to run."""

    def __init__(self, rng):
        self.rng, self.device = rng, _native.Device(rng.choice(_native.instruction_sets()), rng.choice([1, 2]))
        self.heads, head_dim = rng.choice([1, 3]), rng.choice([2, 5, 18])
        self.width, self.head_dim = self.heads * head_dim, head_dim
        self.delta = rng.choice([(), (1, 1, self.heads, head_dim, head_dim, rng.choice([1, 4, self.index()]))])
        layers, windows = [(0, self.heads, head_dim)] * 2, [rng.choice([0, 0, 2])]
        self.layout = _native.PageLayout(layers, windows, rng.random() < 0.5, _native.DeltaShape(*self.delta))

    def size(self):
        return self.width if self.rng.random() < 0.6 else self.rng.choice([1, 2, 3, 16, 33, 2 * self.width])

    def index(self):
        return self.rng.choice([0, 1] if self.rng.random() < 0.8 else NUMBERS)

    def floats(self, optional=False):
        return None if optional and self.rng.random() < 0.5 else np.ones(self.size(), "f")

    def matrix(self, outputs, k):
        gated, storage = self.rng.random() < 0.2, self.rng.choice(list(_native.Storage))
        if storage == _native.Storage.grouped:
            return self.grouped_matrix(outputs, k, gated)
        matrix = _native.Matrix(self.device, outputs, k, storage, gated)
        if self.rng.random() < 0.9:
            matrix.fill([(np.ones((outputs, k), "f"), _native.Storage.float32)] * (1 + gated))
        return matrix

    def grouped_matrix(self, outputs, k, gated):
        rng = self.rng
        codes, scales, groups = rng.choice(list(_native.Codes)), rng.choice(list(_native.Scales)), np.arange(k) // 16
        with suppress(*REFUSALS):
            groups = rng.choice([groups, groups // 2, np.arange(k) % 3, np.full(k, self.index())])
            grouping = _native.Grouping(codes, scales, groups.tolist(), rng.random() < 0.3)
            matrix, count = _native.Matrix(self.device, outputs, grouping, gated), groups.max() + 1
            half, inner = np.ones((outputs, 1), "e"), np.ones((outputs, count), "b")
            choices = [[inner.astype("e")], [half, inner], [half, inner] * 2, [inner.astype("f")] * 2]
            with suppress(*REFUSALS):
                planes = choices[scales.value] if rng.random() < 0.8 else rng.choice(choices)
                matrix.fill_codes(self.index(), np.full((outputs, k), rng.randrange(256), "B"), planes)
            return matrix
        return _native.Matrix(self.device, outputs, k, _native.Storage.float32, gated)

    def dense(self, graph, x, outputs):
        matrix = _native.Matrix(self.device, outputs, graph.width(x), _native.Storage.float32, False)
        return graph.linear(x, matrix, None, _native.Activation.none, None)

    def experts(self, graph, x, activation):
        storage, inner, width = self.rng.choice(list(_native.Storage)), self.size(), graph.width(x)
        pair = tuple(
            _native.Matrix(self.device, *shape, storage, gated)
            for *shape, gated in ((inner, width, True), (width, inner, False))
        )
        experts = _native.Experts([pair] * 3, activation, self.rng.choice([1, 3, self.index()]), True)
        return graph.experts(x, self.dense(graph, x, self.rng.choice([3, 3, 2])), experts)

    def delta_net(self, graph, x, activation):
        channels, taps = (2 + self.heads) * self.head_dim, min(self.delta[-1], 9) if self.delta else 1
        mixed, by_head = self.dense(graph, x, channels), self.dense(graph, x, self.heads)
        weights = np.ones((taps, channels), "f"), np.ones(self.heads, "f"), np.ones(self.heads, "f")
        return graph.delta_net(mixed, by_head, by_head, self.index(), *weights, activation)

    def extend(self, graph, values):
        rng, size, index, floats = self.rng, self.size, self.index, self.floats
        x, y, z = rng.choices(values, k=3) if rng.random() < 0.95 else (index(), index(), index())
        activation, keys = rng.choice(list(_native.Activation)), rng.choice(list(_native.Keys))
        scoring = _native.Scoring(1.0, rng.choice([0.0, *FRACTIONS]), floats(True))
        far = rng.choice([None, _native.GlobalKeys(y, z, rng.choice([1, 4, 60, -1]), np.ones(3 * self.heads, "f"))])
        operations = [
            lambda: graph.embed(self.matrix(9, size()), 1.0),
            lambda: graph.input(size()),
            lambda: graph.add_positions(x, self.matrix(40, size()), index(), index(), True),
            lambda: graph.add(x, y),
            lambda: graph.gate(x, y, activation),
            lambda: graph.scale(x, rng.choice(FRACTIONS)),
            lambda: graph.soft_cap(x, rng.choice(FRACTIONS)),
            lambda: graph.block_sums(x, rng.choice([4, index()])),
            lambda: graph.stack_taps([(x, rng.choice([-1, index()])), (y, 1)][: rng.randrange(3)]),
            lambda: self.experts(graph, x, activation),
            lambda: self.delta_net(graph, x, activation),
            lambda: graph.gather(x, [index() for _ in range(rng.choice([0, 1, size()]))]),
            lambda: graph.norm(x, floats(), floats(True), rng.choice(FRACTIONS), rng.random() < 0.5, 1.0),
            lambda: graph.linear(x, self.matrix(size(), size()), floats(True), activation, rng.choice([None, y])),
            lambda: graph.slice(x, index(), size()),
            lambda: graph.rope_angles(floats(), floats(), floats(), index()),
            lambda: graph.rope(x, y, size()),
            lambda: graph.write_cache(index(), x, y),
            lambda: graph.paged_attention(x, index(), keys, scoring),
            lambda: graph.encoder_attention(x, y, z, rng.choice([self.heads, index()]), scoring, index(), far),
        ]
        with suppress(*REFUSALS):
            values += [value] if (value := rng.choice(operations)()) is not None else []

    def graph(self, first):
        graph = _native.Graph(self.device, self.layout, "fuzzed")
        values = [first(graph)]
        for _ in range(self.rng.randrange(8)):
            self.extend(graph, values)
        graph.finish(values[-1])
        return graph, graph.width(values[-1])

    def run(self):
        def embed(graph):
            return graph.embed(self.matrix(9, self.width), 1.0)

        encoder, _ = self.graph(self.rng.choice([embed, embed, lambda graph: graph.input(self.width)]))
        decoder, width = self.graph(embed)
        head, _ = self.graph(lambda graph: graph.input(width))
        model = _native.Executor(self.rng.choice([encoder, None]), decoder, head, 4, True)
        span = Span(1, 3, [5] * self.rng.choice([1, 17]), [2, 3], ENCODED)
        span = span._replace(
            states=[self.index() for _ in range(self.rng.choice([1, 2, 2, 3]) * self.layout.state_pages)]
        )
        params = SamplerParams(alignment_heads=[(self.index(), self.index())] * (self.rng.random() < 0.3))
        plan = plan_of([], [SOURCE] * (self.rng.random() < 0.3), [span], [SampleRequest(0, params, [])])
        features = np.ones((self.rng.choice([17, 60]), self.rng.choice([self.width, 1])), "f")
        plan.encoder.features += [features] * (self.rng.random() < 0.3)
        model.execute(plan)
        with suppress(*REFUSALS):
            tokens, pages = [5] * self.rng.choice([0, 1, 60]), [0, 1, 2, self.index()]
            encoding = _native.SourceEncoding(model, tokens, pages, None, self.rng.choice([None, features]))
            for _ in range(3):
                encoding.advance(self.rng.choice([20, 40, 60, *NUMBERS]))
