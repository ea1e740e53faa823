"""One suite for all three backends."""

import functools
import gc
import random

import pytest

from samewise import LLM, GenerationError, SamplingParams
from samewise.compare.judge import judge, scores_agree
from tests.support.engines import inspect, is_empty
from tests.support.models import FAMILIES, edit_tensors
from tests.support.requests import random_ids, random_rules, random_search

pytestmark = [
    pytest.mark.parametrize("backend", ["cpu", "torch", "transformers"]),
    pytest.mark.parametrize("family", FAMILIES),
]

PROMPT = "the red fish is one"


@functools.cache
def engine(name, backend, **options):
    return LLM(name, backend=backend, device="cpu", **options)


@pytest.fixture(scope="module", autouse=True)
def _release_engines():
    """Each torch engine reserves a quarter of the memory, and with four of them Linux may refuse a fork."""
    yield
    engine.cache_clear()
    gc.collect()


@pytest.fixture
def model(tiny, family):
    return tiny(family)


@pytest.fixture
def llm(model, backend):
    return engine(model.name, backend)


def ids(results):
    return [output.token_ids for result in results for output in result.outputs]


def test_the_default_is_greedy_for_30_tokens(model, llm):
    [result] = llm.generate(PROMPT)
    assert judge(model.reference(PROMPT, max_new_tokens=30), result.outputs).kind == "equal"
    assert result.outputs[0].text == model.llm.generate(PROMPT)[0].outputs[0].text
    assert result.settings == model.llm.generate(PROMPT)[0].settings


def test_one_seed_gives_one_sample_everywhere(model, llm):
    for settings in (
        {"do_sample": True},
        {"temperature": 1.5, "top_p": 0.9, "n": 3},
        {"do_sample": True, "num_beams": 3},
    ):
        samples = [ids(llm.generate(PROMPT, seed=seed, max_tokens=12, **settings)) for seed in (7, 8)]
        assert samples == [ids(model.llm.generate(PROMPT, seed=seed, max_tokens=12, **settings)) for seed in (7, 8)]
        assert samples[0] != samples[1]


def test_beams_return_one_sequence_unless_asked(model, llm):
    assert len(model.check(PROMPT, llm, num_beams=4, max_new_tokens=20).outputs) == 1
    assert len(model.check(PROMPT, llm, num_beams=4, num_return_sequences=3, max_new_tokens=8).outputs) == 3


def test_the_generation_file_applies_to_keywords_only(model, backend, tmp_path):
    tuned = model.copy(tmp_path, num_beams=2, repetition_penalty=1.7, max_new_tokens=9)
    llm = engine(tuned.name, backend)
    assert tuned.check(PROMPT, llm).settings["num_beams"].source == "model"
    assert ids(llm.generate(PROMPT, SamplingParams())) == ids(model.llm.generate(PROMPT))


def test_stops_and_streams(model, llm):
    sampling = {"temperature": 3.0, "seed": 1, "ignore_eos": True}
    [free] = llm.generate(PROMPT, **sampling)[0].outputs
    stop = next(letter for letter in free.text[5:] if letter.isascii() and letter not in free.text[:5])
    assert (
        "".join(piece.outputs[0].text for piece in llm.stream(PROMPT, stop=stop, **sampling))
        == free.text.split(stop)[0]
    )
    token = free.token_ids[9]
    assert ids(llm.generate(PROMPT, stop_token_ids=[token], **sampling)) == [
        free.token_ids[: free.token_ids.index(token) + 1]
    ]


def test_scores_and_grammars(model, llm):
    ours, expected = (each.score(PROMPT, " two fish and the red one")[0].outputs[0] for each in (llm, model.llm))
    assert scores_agree(ours.cumulative_logprob, expected.cumulative_logprob)
    structure = {"structured_outputs": {"regex": "(é|no) [0-9]{3}"}, "num_beams": 2}
    assert ids(llm.generate(PROMPT, **structure)) == ids(model.llm.generate(PROMPT, **structure))


def test_a_mixed_batch_in_a_small_cache_equals_the_reference(model, backend):
    llm, rng, vocabulary = (
        LLM(model.name, backend=backend, device="cpu", max_num_batched_tokens=24),
        random.Random(0),
        model.theirs.config.vocab_size,
    )
    inspect(llm, lambda core: setattr(core.kv_cache.pool, "size", 30))
    stem = random_ids(rng, vocabulary, 40)
    requests = [
        (
            stem[: rng.choice([1, 17, 40])],
            {"max_new_tokens": 12, **random_rules(rng, vocabulary, stem), **random_search(rng)},
        )
        for _ in range(10)
    ]
    requests += [([token], {"num_beams": 2, "min_new_tokens": 70, "max_new_tokens": 70}) for token in range(5, 13)]
    results = llm.generate([prompt for prompt, _ in requests], [SamplingParams(**settings) for _, settings in requests])
    for (prompt, settings), result in zip(requests, results, strict=True):
        assert judge(model.reference(prompt, **settings), result.outputs).passes, settings
    assert inspect(llm, lambda core: core.scheduler.num_preemptions) > 0
    assert inspect(llm, is_empty)


def test_nan_fails_one_request_and_reaches_no_other(model, backend, family, tiny, tmp_path):
    """The bad request leaves NaN in pages that the good ones then reuse."""
    clean = tiny(family, tie_word_embeddings=False) if family != "t5" else model
    spoilt = clean.copy(tmp_path)

    def spoil(tensors):
        tensors.setdefault("lm_head.weight", tensors.get("shared.weight", tensors.get("lm_head.weight")).clone())
        for name, tensor in tensors.items():
            if any(part in name for part in ("shared", "embed_tokens", "wte")):
                tensor[9] = float("nan")

    edit_tensors(spoilt.name, spoil)
    llm, good = engine(spoilt.name, backend), {"suppress_tokens": [9], "max_tokens": 5}
    with pytest.raises(GenerationError, match="not finite") as caught:
        llm.generate([[5] * 20 + [9] * 20, [5] * 18], **good)
    expected = ids(clean.llm.generate([[5] * 18, [6] * 3], **good))
    assert ids([caught.value.results[1], *llm.generate([6] * 3, **good)]) == expected
