"""A transcript's bits do not depend on what else runs, or on how the engine is set up."""

import random

import pytest

from samewise import LLM, _native
from samewise.backends.machine import MEMORY_BOUND_TOKENS
from tests.support.drafts import draft_at_random
from tests.support.effort import repetitions
from tests.support.engines import cache_bytes, inspect, is_empty
from tests.support.runners import SHORTEST
from tests.support.speech import RATE, tones

SETTINGS = [
    {},
    {"return_timestamps": "word", "logprobs": 1},
    {"num_beams": 3, "return_timestamps": "word", "logprobs": 0, "condition_on_prev_tokens": True},
    {
        "temperature": [0, 0.05, 1],
        "logprob_threshold": -2.2,
        "no_speech_threshold": 0.004,
        "best_of": 2,
        "num_beams": 2,
    },
    {"temperature": 0.8, "top_p": 0.9, "prompt": "the red fish and the one", "logprobs": 2},
    {"language": "de", "suppress_tokens": list(range(281, 343)), "max_tokens": 30, "allowed_token_ids": [5, 6, 7]},
]


@pytest.mark.parametrize("precision", [{}, {"quantization": "int8"}], ids=str)
def test_every_schedule_gives_the_same_transcripts(whisper, monkeypatch, precision):
    model, rng, sets = whisper(), random.Random(str(precision)), _native.instruction_sets()
    sounds = [(tones(seconds, seed), RATE) for seed, seconds in enumerate([0.4, 2.3, 1.0, 1.6, 0.9])]
    calls = [(sounds[::2] if "allowed_token_ids" in settings else sounds, settings) for settings in SETTINGS]
    plain = {"enable_vocabulary_screening": False, "enable_speculation": False, "enable_prefix_caching": False}
    with LLM(model.name, threads=1, **plain, **precision) as llm:
        alone = [[llm.transcribe(sound, **settings)[0] for sound in own] for own, settings in calls]
    assert {each.temperature for result in alone[3] for each in result.segments} >= {0, 1}

    draft_at_random(monkeypatch, rng)
    preemptions = accepted = screened = 0
    for trial in range(repetitions(3, 9)):
        monkeypatch.setenv("SAMEWISE_ISA", name := sets[-1] if trial == 2 else rng.choice(sets[:-1] or sets))
        monkeypatch.setitem(MEMORY_BOUND_TOKENS, name, 3)
        options = {
            "threads": rng.choice([1, 2, 3]),
            "max_num_batched_tokens": rng.choice([3, 16, 512]) if trial else 512,
            "max_step_seconds": SHORTEST if trial % 2 else None,
            "enable_prefix_caching": trial % 3 != 2,
            "kv_cache_memory_bytes": cache_bytes(model, 500 if trial % 3 == 1 else 20) // (2 if precision else 1),
            "speculative_config": {"model": whisper(decoder_layers=1).name} if trial % 3 == 1 else None,
        }
        with LLM(model.name, **options, **precision) as llm:
            for (own, settings), expected in zip(calls, alone, strict=True):
                other = llm.transcribe_stream(sounds[1], **SETTINGS[2])
                pieces = [next(other)]
                assert llm.transcribe(own, **settings) == expected, (options, settings)
                assert [each for piece in (*pieces, *other) for each in piece.segments] == alone[2][1].segments
            assert inspect(llm, is_empty)
            preemptions += llm.get_stats().preemptions
            accepted += llm.get_draft_stats().accepted_tokens
            screened += inspect(llm, lambda core: core.runner.num_screened)
    assert min(preemptions, accepted) > 0
    assert (screened > 0) == (not precision)


def test_a_whisper_that_drafts_for_itself_is_nearly_always_right(whisper, monkeypatch):
    """That shows that a draft model hears the same sound, and has the rules of the timestamps."""
    model, sound = whisper(), (tones(6), RATE)
    monkeypatch.setitem(MEMORY_BOUND_TOKENS, _native.instruction_sets()[0], 3)
    expected = model.llm.transcribe(sound, return_timestamps="word", min_tokens=20)
    draft_at_random(monkeypatch, random.Random(0), ngrams=False)
    with LLM(model.name, speculative_config={"model": model.name, "quantization": "none"}) as llm:
        assert llm.transcribe(sound, return_timestamps="word", min_tokens=20) == expected
        _, drafted, accepted = llm.get_draft_stats()
    assert accepted > 0.9 * drafted > 20


def test_a_window_is_encoded_once_for_all_its_searches(whisper):
    with LLM(whisper().name, enable_prefix_caching=False) as llm:
        runner, encoded = llm._engine.core.runner, []
        execute = runner.execute
        runner.execute = lambda plan: encoded.append(len(plan.encoder)) or execute(plan)
        settings = {"temperature": [0, 0.5, 1], "compression_ratio_threshold": 0, "logprobs": 0}
        [result] = llm.transcribe((tones(2.5), RATE), **settings)
    assert {each.temperature for each in result.segments} == {1}
    assert sum(encoded) == len({each.seek for each in result.segments}) > 2
