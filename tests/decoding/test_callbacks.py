"""transformers' three callbacks, in `LLM`, `AsyncLLM` and `pipeline`."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from samewise import LLM, AsyncLLM, GenerationError, InputError, SamplingParams, pipeline
from samewise.compare.judge import judge
from samewise.decoding import callbacks
from tests.engine.test_same_bits import random_requests
from tests.support.callbacks import Ripple, SumIsDivisible, allowing
from tests.support.effort import cases
from tests.support.engines import cache_bytes, inspect, is_empty
from tests.support.models import FAMILIES
from tests.support.requests import bits, random_ids, random_rules, random_search

IDLE = {"logits_processor": [lambda ids, scores: scores], "stopping_criteria": [lambda ids, scores: False]}


@pytest.mark.parametrize("family", FAMILIES)
def test_random_callbacks_give_transformers_answer(tiny, family):
    model, rng = tiny(family), random.Random(family)
    vocabulary = model.theirs.config.vocab_size
    for _ in range(25):
        prompts = [random_ids(rng, vocabulary, rng.choice([1, 5, 17])) for _ in range(2)]
        settings = random_rules(rng, vocabulary, range(4, 90)) | random_search(rng) | {"max_new_tokens": 8}
        settings.pop("stop_strings", None)
        given = {"logits_processor": [Ripple()], "stopping_criteria": [SumIsDivisible(7)]}
        given = {name: each for name, each in given.items() if rng.random() < 0.6}
        restricts = rng.random() < 0.6
        results = model.llm.generate(
            prompts, **settings, **given, prefix_allowed_tokens_fn=allowing(vocabulary) if restricts else None
        )
        for index, (ids, result) in enumerate(zip(prompts, results, strict=True)):
            own = {"prefix_allowed_tokens_fn": allowing(vocabulary, index)} if restricts else {}
            theirs = model.theirs.generate(
                torch.tensor([ids]),
                attention_mask=torch.ones(1, len(ids), dtype=torch.long),
                **settings | given | own,
                return_dict_in_generate=True,
                output_scores=True,
            )
            start = len(result.decoder_prompt_token_ids or ids)
            lengths = (theirs.beam_indices >= 0).sum(1).tolist() if "num_beams" in settings else [None]
            expected = [row[start:][:length] for row, length in zip(theirs.sequences.tolist(), lengths, strict=True)]
            if "num_beams" in settings:
                # Where too few beams are left, transformers fills up with some that start from -1e9.
                scores = [score for score in theirs.sequences_scores.tolist() if score > -1e6]
                assert [output.score for output in result.outputs] == pytest.approx(scores, rel=1e-4, abs=1e-4)
                del expected[len(scores) :]
            assert [output.token_ids for output in result.outputs] == expected, (settings, given, restricts)


@pytest.mark.parametrize("search", [{}, {"num_beams": 3}], ids=str)
def test_they_are_given_what_transformers_gives_them(tiny, search):
    model, ids = tiny("t5"), [5, 6, 7]

    def calls_by(generate):
        seen = []

        def processor(input_ids, scores):
            seen.append((input_ids.clone(), scores.clone()))
            return scores

        def criterion(input_ids, scores):
            seen.append((input_ids.clone(), scores))
            return torch.zeros(len(input_ids), dtype=torch.bool)

        settings = {"max_new_tokens": 4, "repetition_penalty": 1.5, "min_new_tokens": 2, **search}
        generate(torch.tensor([ids]), **settings, logits_processor=[processor], stopping_criteria=[criterion])
        return seen

    ours = calls_by(model.llm.generate)
    assert len(ours) == 8
    torch.testing.assert_close(ours, calls_by(model.theirs.generate), atol=1e-4, rtol=1e-4)


def test_samples_keep_their_rows_after_they_end(tiny):
    rows = []
    settings = {"n": 3, "seed": 1, "temperature": 9, "max_tokens": 12, "ignore_eos": True, "pad_token_id": 2}

    def ends_the_second(ids, _):
        rows[:] = ids.tolist()
        return torch.tensor([False, ids.shape[1] == 4, False])

    [result] = tiny("gpt2").llm.generate([[5]], **settings, stopping_criteria=ends_the_second)
    assert [(len(each.token_ids), each.finish_reason) for each in result.outputs] == [
        (12, "length"),
        (3, "stop"),
        (12, "length"),
    ]
    assert rows == [[5, *each.token_ids, *[2] * (12 - len(each.token_ids))] for each in result.outputs]


@pytest.mark.parametrize("family", cases(["t5"], ["t5", "llama"]))
def test_callbacks_that_change_nothing_change_no_bit_in_any_schedule(tiny, family):
    model, rng = tiny(family), random.Random(family)
    requests = list(random_requests(rng, model.theirs.config, 24))
    growing = {"temperature": 3.0, "max_tokens": 70, "ignore_eos": True, "do_sample": True}
    requests += [
        ([7, seed], SamplingParams(seed=seed, n=4, num_beams=[1, 4][seed % 2], **growing)) for seed in range(4)
    ]
    prompts, params = map(list, zip(*requests, strict=True))
    expected, preemptions = list(map(bits, model.llm.generate(prompts, params))), 0
    for options in (
        {},
        {"max_num_seqs": 5, "max_num_batched_tokens": 7},
        {"kv_cache_memory_bytes": cache_bytes(model, 36)},
    ):
        with LLM(model.name, **options) as llm, ThreadPoolExecutor(3) as pool:
            calls = [pool.submit(llm.generate, prompts, params, **given) for given in (IDLE, IDLE, {})]
            for call in calls:
                assert list(map(bits, call.result(120))) == expected
            assert inspect(llm, is_empty)
            preemptions += llm.get_stats().preemptions
    assert preemptions


@pytest.mark.parametrize("backend", ["torch", "transformers"])
def test_the_other_backends(tiny, backend):
    model, settings = tiny("t5"), {"num_beams": 3, "max_new_tokens": 6, "stopping_criteria": [SumIsDivisible(7)]}
    [result] = LLM(model.name, backend=backend).generate([[5, 6]], **settings)
    assert judge(model.reference([5, 6], **settings), result.outputs).passes


def test_a_callback_that_waits_holds_up_no_other_call_and_the_engine_rests(tiny):
    is_waiting, may_go_on = threading.Event(), threading.Event()

    def waiting(ids, scores):
        is_waiting.set()
        assert may_go_on.wait(60)
        return scores

    # The one slot is the waiting call's, so the other has to take it.
    with LLM(tiny("t5").name, max_num_seqs=1) as llm, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(llm.generate, ["one", "two"], logits_processor=waiting)
        assert is_waiting.wait(60)
        expected = llm.generate(["one", "two"])
        assert any(not llm._engine.core.has_work or threading.Event().wait(0.01) for _ in range(6000))
        may_go_on.set()
        assert list(map(bits, slow.result(60))) == list(map(bits, expected))


def test_a_callback_may_use_the_engine(tiny):
    with LLM(tiny("t5").name, max_num_seqs=1) as llm:
        [result] = llm.generate("one", max_tokens=3, prefix_allowed_tokens_fn=lambda *_: first_tokens(llm))
        assert result.outputs[0].token_ids == first_tokens(llm) * 3


def first_tokens(llm):
    return llm.generate("two", max_tokens=1)[0].outputs[0].token_ids


@pytest.mark.parametrize("name", callbacks.CALLBACK_NAMES)
def test_a_callback_that_raises_fails_its_call_alone(tiny, name):
    llm = tiny("t5").llm
    expected = llm.generate("one", max_tokens=40, ignore_eos=True)[0].outputs[0].token_ids
    other = llm.stream("one", max_tokens=40, ignore_eos=True)
    pieces = [next(other)]
    with pytest.raises(ZeroDivisionError):
        llm.generate(["one", "two"], num_beams=2, **{name: lambda *_: 1 / 0})
    assert [token for piece in (*pieces, *other) for token in piece.outputs[0].token_ids] == expected
    assert inspect(llm, is_empty)


@pytest.mark.parametrize(
    ("name", "callback", "message"),
    [
        ("logits_processor", lambda ids, scores: None, "scores of the shape"),
        ("logits_processor", lambda ids, scores: scores[0], "scores of the shape"),
        ("logits_processor", lambda ids, scores: scores * np.nan, "returned NaN"),
        ("logits_processor", lambda ids, scores: scores - np.inf, "mask every token"),
        ("prefix_allowed_tokens_fn", lambda *_: [], "at least one token id"),
        ("prefix_allowed_tokens_fn", lambda *_: [10**6], "token id from 0 to"),
        ("prefix_allowed_tokens_fn", lambda *_: ["a"], "token id from 0 to"),
        ("stopping_criteria", lambda *_: None, "true or false"),
        ("stopping_criteria", lambda *_: [True, False], "each of its 1 rows"),
    ],
)
def test_a_wrong_result_is_named(tiny, name, callback, message):
    with pytest.raises(GenerationError, match=message):
        tiny("t5").llm.generate("one", **{name: callback})


def test_what_is_no_function_or_no_setting_is_refused(tiny):
    with pytest.raises(InputError, match="must be a function"):
        tiny("t5").llm.generate("one", stopping_criteria=["."])
    with pytest.raises(InputError, match="a keyword of LLM's generate"):
        SamplingParams(logits_processor=[Ripple()])


def test_a_score_of_infinity_forces_its_token_and_a_structure_still_holds(tiny):
    llm = tiny("gpt2").llm

    def forcing(ids, scores):
        scores[:, 9] = np.inf
        return scores

    assert llm.generate("one", logits_processor=forcing, temperature=0.1, max_tokens=2)[0].outputs[0].token_ids == [
        9,
        9,
    ]
    others = sorted(set(range(llm.model_info.vocab_size)) - set(llm.get_tokenizer().encode(" yes")))
    for labels in ([" yes", " no"], [" no", " yes"]):
        [result] = llm.generate(
            "one", structured_outputs={"choice": labels}, prefix_allowed_tokens_fn=lambda *_: others
        )
        assert result.outputs[0].text == " no"


def test_without_pytorch_they_get_arrays(tiny, monkeypatch):
    monkeypatch.setattr(callbacks, "_torch", lambda: None)
    kinds = set()
    tiny("t5").llm.generate("one", logits_processor=lambda *given: kinds.update(map(type, given)) or given[1])
    assert kinds == {np.ndarray}


def test_streams_asyncio_and_pipelines_take_them(tiny):
    model = tiny("t5")
    given = {"logits_processor": [Ripple()], "prefix_allowed_tokens_fn": allowing(80), "num_beams": 2, "max_tokens": 9}
    expected = [result.outputs[0].text for result in model.llm.generate(["one", "two"], **given)]
    assert expected[0] != model.llm.generate("one", num_beams=2, max_tokens=9)[0].outputs[0].text
    assert "".join(result.outputs[0].text for result in model.llm.stream("one", **given)) == expected[0]
    with AsyncLLM(model.name) as llm:
        results = asyncio.run(llm.generate(["one", "two"], **given))
    assert [result.outputs[0].text for result in results] == expected
    plain = {"return_tensors": True, "max_tokens": 9, "num_beams": 2}
    ids = model.llm.generate("one", **given)[0].outputs[0].token_ids
    translate = pipeline("text2text-generation", model.name, logits_processor=given["logits_processor"])
    assert translate("one", **plain, prefix_allowed_tokens_fn=allowing(80)) == [{"generated_token_ids": [0, *ids]}]
