"""The public API, and the engine's life under it."""

import copy
import dataclasses
import gc
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from samewise import LLM, GenerationError, InputError, SamplingParams
from tests.support.engines import cache_bytes, inspect, is_empty
from tests.support.models import FAMILIES, edit_tensors

PROMPT = "the red fish"
ENDLESS = {"max_tokens": 200_000, "ignore_eos": True}


@pytest.fixture
def endless(tiny):
    """An engine on which ENDLESS would take many minutes."""
    with LLM(tiny("t5").name, max_model_len=300_000) as llm:
        yield llm


def test_every_form_of_a_prompt_gives_one_answer(tiny):
    llm = tiny("t5").llm
    [expected] = llm.generate(PROMPT)
    ids = expected.prompt_token_ids
    forms = [
        {"prompt": PROMPT},
        ids,
        np.array(ids),
        {"prompt_token_ids": ids},
        {"encoder_prompt": PROMPT},
        {"encoder_prompt": {"prompt_token_ids": ids}, "decoder_prompt": None},
        {"encoder_prompt": ids, "decoder_prompt": [0]},
    ]
    for results in [*map(llm.generate, forms), llm.generate(iter(forms))]:
        assert all(result.outputs == expected.outputs for result in results)
    assert len(results) == len(forms)
    assert (expected.prompt, expected.encoder_prompt_token_ids, expected.decoder_prompt_token_ids) == (PROMPT, ids, [0])
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("family", "prompts", "settings", "message"),
    [
        ("gpt2", ["a", [5, 70000]], {}, r"Prompt 2 of 2: .* id 70000, but .* from 0 to \d+"),
        ("gpt2", [[-1]], {}, "id -1"),
        ("gpt2", [[1.5]], {}, "id 1.5"),
        ("gpt2", "", {}, "empty"),
        ("gpt2", None, {}, "A prompt is a text"),
        ("gpt2", b"a", {}, "A prompt is a text"),
        ("gpt2", [{"role": "user", "content": "a"}], {}, "use chat"),
        ("gpt2", {"encoder_prompt": "a"}, {}, "no encoder"),
        ("gpt2", "\ud800", {}, "surrogate"),
        ("gpt2", "a" * 2_000_000, {}, "limit is 1048576"),
        ("gpt2", [5] * 256, {}, "256 tokens .* context of 256. Shorten it, or pass truncate_prompt_tokens"),
        ("gpt2", [5] * 200, {"max_tokens": 57}, "200 tokens and 57 more .* 256"),
        ("gpt2", "a", {"stop_token_ids": [70000], "min_tokens": 2}, "stop_token_ids has the id 70000"),
        ("gpt2", ["a", "b"], {"sampling_params": [SamplingParams()]}, "1 SamplingParams for 2 prompts"),
        ("gpt2", "a", {"sampling_params": {"n": 2}}, "must be a samewise.SamplingParams"),
        ("bart", [5] * 257, {}, "source has 257 tokens, and the limit is 256"),
        ("bart", "a", {"max_tokens": 256}, "decoder's context of 256"),
        ("t5", [5] * 4097, {}, "limit is 4096.*max_model_len"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and value.isascii() else "",
)
def test_a_bad_call_is_refused_before_any_of_it_is_queued(tiny, monkeypatch, family, prompts, settings, message):
    llm = tiny(family).llm
    monkeypatch.setattr(llm._engine, "submit", None)
    with pytest.raises(InputError, match=message):
        llm.generate(prompts, **settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 2}, "no tensor parallelism"),
        ({"quantization": "hqq"}, "quantization.*'hqq'.*int8|quantization.*int8.*'hqq'"),
        ({"max_model_length": 5}, "Did you mean max_model_len"),
        ({"temperature": 1}, "pass it to generate"),
        ({"max_model_len": 257}, "only 256 positions"),
        ({"dtype": "int8"}, "one of auto, float32"),
        ({"kv_cache_memory_bytes": 10}, "a page of 16 tokens"),
        ({"override_generation_config": {"n": 2, "do_sample": False}}, r"n=2 \(override\)"),
    ],
)
def test_a_bad_option_is_refused_by_name(tiny, options, message):
    with pytest.raises(InputError, match=message):
        LLM(tiny("gpt2").name, **options)


def test_vllms_harmless_options_get_a_notice(tiny, caplog):
    options = {
        "enforce_eager": True,
        "tensor_parallel_size": 1,
        "gpu_memory_utilization": 0.9,
        "async_scheduling": True,
    }
    LLM(tiny("gpt2").name, **options, dtype="half")
    assert caplog.messages == [
        "These options of vLLM have no effect in samewise: enforce_eager, tensor_parallel_size.",
        "gpu_memory_utilization has no effect without a GPU. kv_cache_memory_bytes limits the cache.",
        "async_scheduling has no effect on the cpu backend.",
    ]


def test_lengths_reach_the_very_end_of_the_context(tiny):
    assert len(tiny("bart").check([5] * 256, max_new_tokens=255, min_new_tokens=255).outputs[0].token_ids) == 255
    [fitted] = tiny("gpt2").llm.generate([5] * 300, truncate_prompt_tokens=-1, max_tokens=6, ignore_eos=True)
    assert (len(fitted.prompt_token_ids), len(fitted.outputs[0].token_ids)) == (250, 6)
    [fitted] = tiny("gpt2").llm.generate([5] * 300, truncate_prompt_tokens=-1, min_tokens=40)
    assert len(fitted.prompt_token_ids) == 216


@pytest.mark.parametrize(
    "search", [{}, {"n": 3, "seed": 2}, {"n": 2, "best_of": 3, "seed": 2}, {"num_beams": 3, "n": 2}], ids=str
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_stream_joins_to_the_whole_output(tiny, family, search):
    llm, settings = tiny(family).llm, {"max_tokens": 40, "logprobs": 1, "stop": ["sh t", "e3"], **search}
    pieces = list(llm.stream(PROMPT, **settings))
    assert [piece.finished for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert len(pieces) > 1 or search
    for whole in llm.generate(PROMPT, **settings)[0].outputs:
        own = [output for piece in pieces for output in piece.outputs if output.index == whole.index]
        assert "".join(output.text for output in own) == whole.text
        assert [token for output in own for token in output.token_ids] == whole.token_ids
        assert [entry for output in own for entry in output.logprobs] == whole.logprobs
        assert [(o.finish_reason, o.score, o.cumulative_logprob) for o in own if o.finish_reason] == [
            (whole.finish_reason, whole.score, whole.cumulative_logprob)
        ]


def test_how_an_output_ends(tiny):
    model = tiny("gpt2")
    fish = model.tokenizer.convert_tokens_to_ids("Ġfish")

    def ending(**settings):
        [output] = model.llm.generate("a", allowed_token_ids=[fish], **{"max_tokens": 2, **settings})[0].outputs
        return output.text, len(output.token_ids), output.finish_reason, output.stop_reason

    assert ending() == (" fish fish", 2, "length", None)
    assert ending(max_tokens=0) == ("", 0, "length", None)
    assert ending(eos_token_id=fish, max_tokens=1) == (" fish", 1, "stop", None)
    assert ending(forced_eos_token_id=0) == (" fish", 2, "length", None)
    assert ending(forced_eos_token_id=0, skip_special_tokens=False)[0] == " fish<|endoftext|>"
    assert ending(stop_token_ids=[fish]) == ("", 1, "stop", fish)
    assert ending(stop_token_ids=[fish], include_stop_str_in_output=True) == (" fish", 1, "stop", fish)
    assert ending(stop="h f") == (" fis", 2, "stop", "h f")
    assert ending(stop="h f", include_stop_str_in_output=True)[0] == " fish f"


def test_the_prefix_cache_serves_prompts_and_sources_until_it_is_reset(tiny):
    for family, hit in (("gpt2", 32), ("t5", 40)):
        llm, prompt = LLM(tiny(family).name), [7] * 40
        assert [llm.generate(prompt)[0].num_cached_tokens for _ in range(2)] == [0, hit]
        assert llm.reset_prefix_cache()
        assert llm.generate(prompt)[0].num_cached_tokens == 0


def test_a_small_cache_refuses_what_cannot_fit_and_finishes_the_rest(tiny):
    model = tiny("llama", max_position_embeddings=1024)
    llm = LLM(model.name, kv_cache_memory_bytes=cache_bytes(model, 16))
    with pytest.raises(InputError, match=r"400 tokens.* 256. Raise kv_cache_memory_bytes"):
        llm.generate([5] * 400)
    params = [SamplingParams(temperature=1, seed=seed, max_tokens=150, ignore_eos=True) for seed in range(12)]
    assert [r.outputs for r in llm.generate([PROMPT] * 12, params)] == [
        r.outputs for r in model.llm.generate([PROMPT] * 12, params)
    ]
    assert inspect(llm, lambda core: core.scheduler.num_preemptions) > 0
    assert len(llm.generate([5] * 250, ignore_eos=True)[0].outputs[0].token_ids) == 6
    assert "to fit the cache" in llm.generate([5] * 250, SamplingParams(max_tokens=None, temperature=0))[0].notices[0]


@pytest.mark.parametrize("search", [{}, {"num_beams": 2}, {"do_sample": True, "seed": 0}], ids=str)
def test_a_request_that_cannot_go_on_fails_alone(tiny, tmp_path, search):
    model = tiny("llama").copy(tmp_path)
    edit_tensors(model.name, lambda tensors: tensors["model.embed_tokens.weight"][9].fill_(float("nan")))
    plain = SamplingParams(suppress_tokens=[9], **search)
    masked = SamplingParams(allowed_token_ids=[5], no_repeat_ngram_size=1, **search)
    with pytest.raises(GenerationError, match=r"2 of 3 prompts failed. Prompt 2: .*not finite") as caught:
        model.llm.generate([[4], [9], [4]], [plain, plain, masked])
    assert [result and result.outputs for result in caught.value.results] == [
        tiny("llama").llm.generate([4], plain)[0].outputs,
        None,
        None,
    ]
    with pytest.raises(GenerationError, match="After 1 new tokens the settings mask every token"):
        list(model.llm.stream([4], masked))
    assert inspect(model.llm, is_empty)


def test_a_dropped_stream_stops_its_work_running_or_queued(endless):
    stream = endless.stream(PROMPT, **ENDLESS)
    next(stream)
    assert not inspect(endless, is_empty)
    del stream
    assert inspect(endless, is_empty)


def test_ctrl_c_frees_the_call_and_leaves_the_engine_usable(endless):
    before = endless.generate(PROMPT)[0].outputs
    neighbour = endless.stream(PROMPT, **ENDLESS)
    next(neighbour)

    def interrupt():
        while not inspect(endless, lambda core: len(core.scheduler.waiting)):
            pass
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        endless.generate([PROMPT] * 300, **ENDLESS)
    assert inspect(endless, lambda core: (len(core.scheduler.running), len(core.scheduler.waiting))) == (1, 0)
    assert endless.generate(PROMPT)[0].outputs == before


def test_threads_share_an_engine(tiny):
    llm = tiny("bart").llm

    def answer(seed):
        return llm.generate(PROMPT, do_sample=True, seed=seed)[0].outputs

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, range(40))) == list(map(answer, range(40)))


def test_closing_fails_what_is_in_flight_and_frees_the_runner(endless):
    stream = endless.stream(PROMPT, **ENDLESS)
    next(stream)
    runner = inspect(endless, lambda core: weakref.ref(core.runner))
    endless.close()
    with pytest.raises(GenerationError, match="closed"):
        list(stream)
    with pytest.raises(InputError, match="closed"):
        endless.generate(PROMPT)
    assert runner() is None


def test_a_dropped_engine_ends_its_thread_but_not_under_a_stream(tiny):
    llm = LLM(tiny("gpt2").name)
    stream = llm.stream(PROMPT, ignore_eos=True)
    next(stream)
    thread = llm._engine._thread
    del llm
    assert len(list(stream)) == 29
    gc.collect()
    assert not thread.is_alive()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gives_the_same_ids_and_the_parent_carries_on(tiny):
    script = f"""
import os, samewise
llm = samewise.LLM({str(tiny("t5").name)!r}, threads=2, max_model_len=300_000)
before = llm.generate("one")[0].outputs
stream = llm.stream("two", **{ENDLESS})
next(stream)
if os.fork() == 0:
    try:
        list(stream)
    except samewise.GenerationError:
        os._exit(7 if llm.generate("one")[0].outputs == before else 1)
print(os.waitstatus_to_exitcode(os.wait()[1]), llm.generate("one")[0].outputs == before, next(stream).finished)
"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60).stdout
        == "7 True False\n"
    )


def test_the_default_install_needs_no_torch_and_the_import_is_light(tiny):
    script = f"""
import sys, samewise.cli
assert not {{"numpy", "tokenizers", "huggingface_hub", "pydantic"}} & sys.modules.keys()
sys.modules["torch"] = sys.modules["transformers"] = None
samewise.LLM({str(tiny("t5").name)!r}).generate("one", structured_outputs={{"regex": "a"}})
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == ""


def test_a_refused_id_leaves_a_running_stream_unchanged(tiny):
    llm, long = tiny("gpt2").llm, {"max_tokens": 200, "ignore_eos": True}
    stream = llm.stream("one", **long)
    ids = next(stream).outputs[0].token_ids
    for prompt, settings in [
        ("one", {"stop_token_ids": [70_000], "min_tokens": 2}),
        ("one", {"logit_bias": {70_000: 1}}),
        ([70_000], {}),
    ]:
        with pytest.raises(InputError, match="70000"):
            llm.generate(prompt, **settings)
    ids += [token for piece in stream for token in piece.outputs[0].token_ids]
    assert ids == llm.generate("one", **long)[0].outputs[0].token_ids


def test_a_notice_is_a_text_with_a_code_that_survives_a_copy(tiny):
    [result] = tiny("t5").llm.generate("one € " * 9, top_k=5, do_sample=False, truncate_prompt_tokens=9, max_tokens=2)
    assert [notice.code for notice in result.notices] == ["no_effect", "unknown_tokens", "prompt_truncated"]
    assert result.notices[0] == "top_k=5 (request) has no effect: it needs sampling, which is off."
    for other in (copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        assert [(notice, notice.code) for notice in other.notices] == [(each, each.code) for each in result.notices]
    assert json.loads(json.dumps(dataclasses.asdict(result)))["notices"] == result.notices
