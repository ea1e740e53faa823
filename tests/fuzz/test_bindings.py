"""Any arguments give a result or an exception. `make test-sanitizers` also shows that no access is out of bounds."""

from contextlib import suppress

import numpy as np
import pytest

from samewise import LLM, _native
from samewise.plan import LogprobsMode, Pick, Rules, Source, Span, StepPlan
from tests.support.engines import cache_bytes, inspect
from tests.support.mutations import FRACTIONS, NUMBERS, junk, mutated, rounds

REFUSALS = (ValueError, TypeError, IndexError, OverflowError)

RULES = {
    **{name: [5, 6, 5] for name in ("prompt", "source", "ending_tokens", "forced_bos", "forced_eos")},
    **{name: [5, 7] for name in ("suppress_tokens", "begin_suppress_tokens", "allowed_token_ids")},
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "presence_penalty", "frequency_penalty"), 1.5),
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"), 0.5),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_tokens", "max_tokens"), 2),
    **dict.fromkeys(("seed", "top_k", "keep", "candidates", "logprobs"), 3),
    **dict.fromkeys(("do_sample", "renormalize_logits", "beams", "measures"), True),
    "bad_words_ids": [[5, 6], [7]],
    "logit_bias": [[5, 2.0]],
    "logprobs_mode": LogprobsMode.processed_logprobs,
}


def random_pick(rng):
    rules = {name: value for name, value in RULES.items() if rng.random() < 0.3}
    pick = Pick(0, Rules(**mutated(rng, rules) if rng.random() < 0.6 else rules), [5, 6, 5][: rng.randrange(4)])
    pick = pick._replace(mask=rng.randbytes(rng.choice([0, 0, 0, 1, 8, 64])))
    return changed(rng, pick) if rng.random() < 0.3 else pick


def changed(rng, entry):
    name = rng.choice(entry._fields)
    return entry._replace(**{name: mutated(rng, getattr(entry, name))})


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_the_selector(instruction_set):
    device, answered = _native.Device(instruction_set, 2), 0
    for rng in rounds("select", 1500):
        logits = np.random.default_rng(rng.getrandbits(32)).normal(size=(1, rng.choice([1, 8, 17, 64, 500])))
        logits[0, rng.randrange(logits.size) :: 3] = rng.choice([0.0] * 8 + [3e38, -3e38, -np.inf, *FRACTIONS[-2:]])
        with suppress(*REFUSALS):
            for choice in _native.select(device, logits.astype("f"), [random_pick(rng), random_pick(rng)]):
                assert all(0 <= each.token < logits.size for each in choice.chosen + choice.likeliest)
                answered += 1
    assert answered > 300


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}], ids=str)
@pytest.mark.parametrize("family", ["t5", "m2m_100", "gemma3_text"])
def test_steps(tiny, family, options):
    llm = LLM(tiny(family).name, kv_cache_memory_bytes=cache_bytes(tiny(family), 4), threads=2, **options)
    runner, answered = inspect(llm, lambda scheduler: scheduler.runner), 0
    sources = [Source([5] * 17, [0, 1], 0)] * llm.model_info.is_encoder_decoder
    for rng in rounds("step", 800):
        with suppress(*REFUSALS):
            span = Span([5] * rng.choice([1, 3, 17]), rng.choice([0, 15]), [2, 3], next(iter(sources), None), 1)
            plan = StepPlan(copies=[(2, 3)], sources=[*sources], spans=[span], picks=[random_pick(rng)])
            plan.spans += [changed(rng, span)] * (rng.random() < 0.5)
            plan.sources += [changed(rng, source) for source in sources if rng.random() < 0.2]
            plan.copies += [(junk(rng, 0), 1)] * (rng.random() < 0.1)
            answered += len(runner.step(plan))
    assert answered > 80


def test_programs_of_any_operations():
    ran = 0
    for rng in rounds("program", 1500):
        with suppress(*REFUSALS):
            Builder(rng).run()
            ran += 1
    assert ran > 300


class Builder:
    """Most arguments fit, so that many programs get to run."""

    def __init__(self, rng):
        self.rng, self.device = rng, _native.Device(rng.choice(_native.instruction_sets()), rng.choice([1, 2]))
        self.heads, head_dim = rng.choice([1, 3]), rng.choice([2, 5, 18])
        self.width, self.layout = self.heads * head_dim, _native.PageLayout(2, self.heads, head_dim, rng.random() < 0.5)

    def size(self):
        return self.width if self.rng.random() < 0.6 else self.rng.choice([1, 2, 3, 16, 33, 2 * self.width])

    def index(self):
        return self.rng.choice([0, 1] if self.rng.random() < 0.8 else NUMBERS)

    def floats(self, optional=False):
        return None if optional and self.rng.random() < 0.5 else np.ones(self.size(), "f")

    def matrix(self, outputs, depth):
        gated, storage = self.rng.random() < 0.2, self.rng.choice(list(_native.Storage))
        matrix = _native.Matrix(self.device, outputs, depth, storage, gated)
        if self.rng.random() < 0.9:
            matrix.fill([(np.ones((outputs, depth), "f"), _native.Storage.float32)] * (1 + gated))
        return matrix

    def extend(self, program, values):
        rng, size, index, floats = self.rng, self.size, self.index, self.floats
        x, y, z = rng.choices(values, k=3) if rng.random() < 0.95 else (index(), index(), index())
        activation, keys = rng.choice(list(_native.Activation)), rng.choice(list(_native.Keys))
        operations = [
            lambda: program.embed(self.matrix(9, size()), 1.0),
            lambda: program.input(size()),
            lambda: program.add_positions(x, self.matrix(40, size()), index(), index(), True),
            lambda: program.add(x, y),
            lambda: program.norm(x, floats(), floats(True), rng.choice(FRACTIONS), rng.random() < 0.5, 1.0),
            lambda: program.linear(x, self.matrix(size(), size()), floats(True), activation, rng.choice([None, y])),
            lambda: program.slice(x, index(), size()),
            lambda: program.angles(floats(), 1.0),
            lambda: program.rotate(x, y),
            lambda: program.write_cache(index(), x, y),
            lambda: program.attend_cache(x, index(), keys, 1.0, floats(True), index()),
            lambda: program.attend_within(x, y, z, rng.choice([self.heads, index()]), 1.0, floats(True)),
        ]
        with suppress(*REFUSALS):
            values += [value] if (value := rng.choice(operations)()) is not None else []

    def program(self, first):
        program = _native.Program(self.device, self.layout, "fuzzed")
        values = [first(program)]
        for _ in range(self.rng.randrange(8)):
            self.extend(program, values)
        program.finish(values[-1])
        return program, program.width(values[-1])

    def run(self):
        (encoder, _), (decoder, width) = (
            self.program(lambda program: program.embed(self.matrix(9, self.width), 1.0)) for _ in range(2)
        )
        head, _ = self.program(lambda program: program.input(width))
        model = _native.Model(self.rng.choice([encoder, None]), decoder, head, 4, True)
        source = Source([5] * 17, [0, 1], 0)
        span = Span([5] * self.rng.choice([1, 17]), 3, [2, 3], source, 1)
        model.step([], [source] * (self.rng.random() < 0.3), [span], [Pick(0, Rules(), [])])
