"""The draft model's option, and the life of a self-draft."""

import random
import re

import pytest

from samewise import LLM, InputError, LoadError
from samewise.backends import machine
from samewise.backends.machine import MEMORY_BOUND_TOKENS
from tests.support.drafts import draft_at_random
from tests.support.engines import inspect
from tests.support.models import edit_tensors

LONG = {"max_tokens": 60, "ignore_eos": True}


@pytest.fixture(autouse=True)
def only_models_draft(monkeypatch):
    monkeypatch.setitem(MEMORY_BOUND_TOKENS, machine.instruction_set(), 6)
    draft_at_random(monkeypatch, random.Random(0), ngrams=False)


def drafted_and_accepted(llm, prompt="one fish", **settings):
    before = llm.get_draft_stats()
    llm.generate(prompt, **LONG, **settings)
    after = inspect(llm, lambda _: llm.get_draft_stats())
    return after.draft_tokens - before.draft_tokens, after.accepted_tokens - before.accepted_tokens


def test_a_self_draft_waits_for_the_first_answer_and_for_memory(tiny, monkeypatch):
    with LLM(tiny("llama").name) as llm:
        assert drafted_and_accepted(llm) == (0, 0)
        with monkeypatch.context() as patch:
            patch.setattr(machine, "available_memory", lambda: 0)
            assert drafted_and_accepted(llm) == (0, 0)
        assert drafted_and_accepted(llm)[1] > 0


@pytest.mark.parametrize("options", [{"enable_speculation": False}, {"quantization": "int4"}], ids=str)
def test_these_get_no_self_draft(tiny, options):
    with LLM(tiny("llama").name, **options) as llm:
        assert [drafted_and_accepted(llm) for _ in range(2)] == [(0, 0)] * 2


def test_a_self_draft_follows_an_update(tiny, tmp_path):
    other = tiny("llama").copy(tmp_path)
    edit_tensors(other.name, lambda tensors: tensors["lm_head.weight"].neg_())  # The old copy would always be wrong.
    with LLM(tiny("llama").name) as llm:
        assert [drafted_and_accepted(llm)[1] > 5 for _ in range(2)] == [False, True]
        llm.update_weights(other.name)
        assert drafted_and_accepted(llm)[1] > 5


@pytest.mark.parametrize("family", ["t5", "gpt2"])
def test_a_draft_model_reads_a_long_prompt_and_outlives_a_sleep(tiny, family):
    model = tiny(family, **({"n_positions": 700} if family == "gpt2" else {}))
    prompt = random.Random(0).choices(range(4, 60), k=600)
    with LLM(model.name, speculative_config={"model": model.name, "quantization": "none"}) as llm:
        for _ in range(2):
            drafted, accepted = drafted_and_accepted(llm, prompt)
            assert drafted == accepted > 20
            llm.sleep(2)
            llm.update_weights(model.name)
            llm.wake_up()


def test_a_draft_model_stops_at_the_end_of_its_context(tiny):
    with LLM(tiny("gpt2").name, speculative_config={"model": tiny("gpt2", n_positions=40).name}) as llm:
        assert drafted_and_accepted(llm)[0] > 0
        assert drafted_and_accepted(llm, [5] * 40) == (0, 0)


def test_a_token_that_the_draft_model_lacks_leaves_its_request_alone_without_drafts(tiny):
    draft = tiny("gpt2")
    size = draft.llm.model_info.vocab_size
    with LLM(tiny("gpt2", vocab_size=size + 8).name, speculative_config={"model": draft.name}) as llm:
        assert drafted_and_accepted(llm, [5, size + 1]) == (0, 0)
        assert drafted_and_accepted(llm, [[5, size + 1], [5, 6]])[0] > 0


def test_num_speculative_tokens_is_the_most(tiny):
    with LLM(tiny("t5").name, speculative_config={"model": tiny("t5").name, "num_speculative_tokens": 1}) as llm:
        drafted_and_accepted(llm)
        assert llm.get_draft_stats().drafts == llm.get_draft_stats().draft_tokens > 0


def test_the_flag_takes_json_and_the_profile_shows_the_acceptance(run, tiny):
    config = f'{{"model": "{tiny("gpt2").name}", "quantization": "none"}}'
    status, out, _ = run("profile", tiny("gpt2").name, "one", "--ignore-eos", "--speculative-config", config)
    accepted, drafted = re.search(r"(\d+) of (\d+) draft tokens", out).groups()
    assert (status, "draft decoder: attention" in out) == (0, True)
    assert int(accepted) == int(drafted) > 0


@pytest.mark.parametrize(
    ("draft", "more", "words"),
    [
        ("llama", {}, "draft model .*llama.* has another vocabulary than .*gpt2"),
        ("t5", {}, "draft model .*t5.* has an encoder"),
        ("gpt2", {"num_speculative_tokens": 0}, "In speculative_config, .*num_speculative_tokens"),
        (None, {"method": "draft_model"}, 'no "model"'),
    ],
)
def test_a_draft_that_cannot_suit_is_refused(tiny, draft, more, words):
    with pytest.raises(InputError, match=words):
        LLM(tiny("gpt2").name, speculative_config={"model": draft and tiny(draft).name, **more})


@pytest.mark.parametrize(
    ("more", "options", "words"),
    [
        ({"method": "eagle"}, {}, "no effect in samewise: method='eagle'"),
        ({"draft_tensor_parallel_size": 1, "quantization": "fp8"}, {}, "quantization='fp8', 'draft_tensor"),
        ({}, {"enable_speculation": False}, "no effect, since enable_speculation is off"),
        ({}, {"backend": "torch"}, "no effect, since the torch backend takes no drafts"),
    ],
)
def test_what_has_no_effect_is_named(tiny, caplog, more, options, words):
    LLM(tiny("gpt2").name, speculative_config={"model": tiny("gpt2").name, **more}, **options).close()
    assert words in caplog.text


def test_a_draft_model_is_named_as_idle_where_drafts_are_off(tiny, caplog, monkeypatch):
    monkeypatch.delitem(MEMORY_BOUND_TOKENS, machine.instruction_set())
    LLM(tiny("gpt2").name, speculative_config={"model": tiny("gpt2").name}).close()
    assert "no effect, since drafts are off" in caplog.text


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_fault_in_the_draft_models_files_is_named_as_its_own(tiny, tmp_path, name):
    draft = tiny("gpt2").copy(tmp_path)
    (draft.name / name).write_text("{")
    with pytest.raises(LoadError, match=f"^In speculative_config: .*{name}"):
        LLM(tiny("gpt2").name, speculative_config={"model": str(draft.name)})


def test_a_draft_model_must_fit_beside_the_model(tiny, monkeypatch):
    model = tiny("gpt2")
    weight_bytes = inspect(model.llm, lambda core: core.runner.weight_bytes)
    monkeypatch.setattr(machine, "usable_memory", lambda: 300 * 10**6 + weight_bytes)
    LLM(model.name).close()
    with pytest.raises(LoadError, match=r"The main model takes .* Use a smaller draft model"):
        LLM(model.name, speculative_config={"model": model.name})
