"""Priorities, long texts and lists, and Ctrl-C."""

import asyncio
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from samewise import LLM, AsyncLLM, BeamSearchParams, SamplingParams
from samewise.engine.engine import Engine
from samewise.engine.sequence_group import SequenceGroup
from samewise.errors import ContextLengthError, InputError
from samewise.frontend.lanes import HEAVY, LIGHT, weight_of
from samewise.tokenization import StopChecker
from tests.support.models import edit_json

MEGABYTE = "one fish " * 111_111
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def record(monkeypatch, owner, name):
    """Collects each call's thread and arguments."""
    calls, original = [], getattr(owner, name)

    def recorded(*arguments, **keywords):
        calls.append((threading.current_thread(), *arguments))
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, recorded)
    return calls


def test_every_method_takes_a_priority_for_all_prompts_or_for_each(tiny, monkeypatch):
    llm, submitted = tiny("gpt2").llm, record(monkeypatch, Engine, "submit")
    [result, _] = llm.generate(["a", "b"], max_tokens=1, priority=np.array([2, -1]))
    llm.generate("a", max_tokens=1)
    llm.chat([{"role": "user", "content": "a"}], chat_template=TEMPLATE, max_tokens=1, priority=3)
    list(llm.stream("a", max_tokens=1, priority=4))
    llm.score("a", ["b", "c"], priority=5)
    llm.beam_search("a", BeamSearchParams(beam_width=2, max_tokens=1), priority=[6])
    found = [[group.request.priority for group in groups] for _, _, groups in submitted]
    assert (found, "priority" in result.settings) == ([[2, -1], [0], [3], [4], [5, 5], [6]], False)
    for priority, message in (([1], "1 priorities for 2 prompts"), (True, "an integer"), ([1, 0.5], "an integer")):
        with pytest.raises(InputError, match=message):
            llm.generate(["a", "b"], priority=priority)


def test_vllms_scheduling_policies_are_taken(tiny):
    for policy in ("fcfs", "priority"):
        LLM(tiny("gpt2").name, scheduling_policy=policy).close()
    with pytest.raises(InputError, match="one policy"):
        LLM(tiny("gpt2").name, scheduling_policy="shortest")


@pytest.mark.parametrize(
    ("family", "name", "call"),
    [
        ("gpt2", "prompt", lambda llm: llm.generate(MEGABYTE)),
        ("gpt2", "prompt", lambda llm: llm.generate(MEGABYTE, truncate_prompt_tokens=100_000)),
        ("gpt2", "prompt", lambda llm: llm.chat([{"role": "user", "content": MEGABYTE}], chat_template=TEMPLATE)),
        ("gpt2", "prompt", lambda llm: llm.score(MEGABYTE, "a")),
        ("gpt2", "target", lambda llm: llm.score("a", MEGABYTE, truncate_prompt_tokens=-1)),
        ("bart", "source", lambda llm: llm.generate(MEGABYTE)),
        ("bart", "source", lambda llm: llm.chat([{"role": "user", "content": MEGABYTE}], plain_without_template=True)),
        ("bart", "decoder prompt", lambda llm: llm.generate({"encoder_prompt": "a", "decoder_prompt": MEGABYTE})),
    ],
)
def test_a_text_far_beyond_the_context_is_refused_by_its_start(tiny, monkeypatch, family, name, call):
    llm = tiny(family).llm
    encoded = record(monkeypatch, llm.get_tokenizer(), "_encode")
    with pytest.raises(ContextLengthError, match=f"The {name} has .* tokens in the first") as caught:
        call(llm)
    assert sum(len(text) for _, text, _ in encoded) < len(MEGABYTE) // 20
    assert caught.value.limit == llm.model_info.max_model_len < caught.value.requested


@pytest.mark.parametrize(
    ("family", "text"),
    [("bart", "a" + " " * 20_000 + "<mask>"), ("t5", "a" + " " * 80_000 + "b"), ("marian", f">>{'a b ' * 5000}<< a")],
    ids=["swallowed spaces", "dropped spaces", "a language's code"],
)
def test_a_long_text_of_few_tokens_is_taken(tiny, tmp_path, family, text):
    model = tiny(family).copy(tmp_path)
    if family == "bart":  # As in the published models, the mask takes the spaces before it.
        added = json.loads((file := model.name / "tokenizer.json").read_text())["added_tokens"]
        edit_json(file, added_tokens=[token | {"lstrip": token["content"] == "<mask>"} for token in added])
    [result] = model.llm.generate(text, max_tokens=1)
    assert result.prompt_token_ids == model.tokenizer(text).input_ids


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_truncated_text_has_the_ids_of_the_whole(tiny, side):
    llm, text = tiny("gpt2").llm, MEGABYTE[:20_000]
    [result] = llm.generate(text, max_tokens=1, truncate_prompt_tokens=9, truncation_side=side)
    ids = llm.get_tokenizer().encode(text)
    assert result.prompt_token_ids == (ids[-9:] if side == "left" else ids[:9])


def test_bad_words_are_tokenized_once_for_a_call_and_nothing_is_made_on_the_loop(tiny, monkeypatch):
    async def call():
        async with AsyncLLM(tiny("gpt2").name) as llm:
            words = record(monkeypatch, llm.get_tokenizer(), "word_ids")
            groups = record(monkeypatch, SequenceGroup, "__init__")
            await llm.generate(["a"] * 5, bad_words=["one"], max_tokens=1)
            return len(words), len(groups), threading.current_thread() in {each[0] for each in words + groups}

    with ThreadPoolExecutor(1) as thread:  # A browser's driver may keep a loop on this one.
        assert thread.submit(asyncio.run, call()).result(60) == (1, 5, False)


def test_every_form_of_a_large_argument_weighs_much():
    endless = []
    endless.append(endless)
    chat = [{"role": "user", "content": [{"type": "text", "text": MEGABYTE}]}]
    for value in (chat, endless, range(1 << 70), np.zeros((256, 512)), SamplingParams(bad_words=["a" * 1000] * 1000)):
        assert weight_of(value) >= HEAVY
    assert weight_of("Thank you.", SamplingParams(max_tokens=2), {"stop": ["."]}) < LIGHT


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop": ["a"] * 2000}, "stop holds 2000 items in one list, and the limit is 1024"),
        ({"bad_words": ["a" * 2000]}, "2000 characters in one text, and the limit is 1024"),
        ({"bad_words_ids": [[5]] * 70_000}, "70000 items in one list, and the limit is 65536"),
        ({"bad_words_ids": [[5] * 300]}, "300 items in one list, and the limit is 256"),
        ({"allowed_token_ids": range(2_000_000)}, "2000000 items in one list, and the limit is 1048576"),
        ({"logit_bias": range(1_100_000)}, "1100000 entries, and the limit is 1048576"),
        ({"structured_outputs": {"regex": "a" * 300_000}}, "300002 characters, as JSON, and the limit is 262144"),
    ],
)
def test_the_refusal_of_an_overlong_value_names_the_limit(settings, message):
    if "logit_bias" in settings:
        settings = {"logit_bias": dict.fromkeys(settings["logit_bias"], 1)}
    with pytest.raises(InputError, match=message):
        SamplingParams(**settings)


@pytest.mark.parametrize(
    "call", [lambda llm: llm.generate("a"), lambda llm: list(llm.stream("a")), lambda llm: llm.sleep()]
)
def test_a_ctrl_c_that_wakes_no_wait_still_ends_the_call(tiny, call):
    ended, was_in_time = threading.Event(), []

    def interrupt(_):
        # The engine's thread takes the signal, once the caller has had time to wait, and then stands still.
        ended.wait(0.1)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        was_in_time.append(ended.wait(10))

    with LLM(tiny("gpt2").name) as llm:
        llm._engine.post(interrupt)
        with pytest.raises(KeyboardInterrupt):
            call(llm)
        ended.set()
        assert llm.generate("a", max_tokens=1)
    assert was_in_time == [True]


def test_an_output_is_not_searched_for_stop_strings_again_at_its_end(tiny, monkeypatch):
    searches = record(monkeypatch, StopChecker, "_push_token")
    tiny("gpt2").llm.generate("one", max_tokens=50, ignore_eos=True, stop="never written")
    assert len(searches) == 50 + 1
