"""Families that samewise lacks."""

import random
import subprocess
import sys
from pathlib import Path

import pytest

from samewise import LLM, InputError, LoadError, SamplingParams
from samewise.compare.judge import judge
from tests.models.test_families import assert_logprobs_match
from tests.support.models import edit_json, edit_tensors
from tests.support.requests import random_ids

PROMPT = "the red fish is one"
ALL, EQUAL, ONE = "batching all sequences", "batching sequences of equal length", "one sequence at a time"
FOREIGN = {
    "stablelm": ({"like": "llama", "partial_rotary_factor": 0.4}, ALL),
    "starcoder2": ({"like": "llama", "sliding_window": 6, "bos_token_id": 1, "eos_token_id": 2}, ALL),
    "lfm2": ({"like": "llama", "layer_types": ["conv", "full_attention"]}, ALL),
    "bloom": ({"like": "gpt2", "hidden_size": 40}, ALL),
    "mamba": ({"like": "llama", "state_size": 4}, ALL),
    "openai-gpt": ({"like": "gpt2"}, ALL),
    "blenderbot": ({"like": "bart"}, EQUAL),
    "doge": ({"like": "llama", "keep_window_size": 16}, EQUAL),
    "rwkv": ({"like": "llama"}, ONE),
}


@pytest.mark.parametrize("family", FOREIGN)
def test_a_foreign_family_equals_the_reference(tiny, caplog, family):
    config, batching = FOREIGN[family]
    model = tiny(family, **config)
    llm = LLM(model.name)
    assert "transformers backend" in caplog.text
    assert f"no kernels for the model_type '{family}'" in caplog.text
    assert str(llm._engine.core.runner).endswith(batching)
    for search in ({}, {"num_beams": 3, "num_return_sequences": 2})[: 1 if family == "rwkv" else 2]:
        result = model.check(PROMPT, llm, max_new_tokens=14, repetition_penalty=1.3, **search)
        assert result.prompt_token_ids == model.tokenizer(PROMPT).input_ids
    check_a_mixed_batch(model, family, beams=family != "rwkv")


def check_a_mixed_batch(model, seed, beams=True):
    """Its rows start and end at different steps, and a small step makes some of them wait."""
    rng = random.Random(seed)
    prompts = [random_ids(rng, 70, length) for length in (90, 3, 3, 20, 1, 9, 45, 9)]
    each = [{"max_new_tokens": rng.choice([2, 9, 14]), "num_beams": rng.choice([1, 1, 1 + beams])} for _ in prompts]
    params = [SamplingParams(**settings, generation_config="auto") for settings in each]
    for options in ({"max_num_seqs": 5}, {"max_num_batched_tokens": 4}):
        with LLM(model.name, backend="transformers", **options) as llm:
            for prompt, settings, result in zip(prompts, each, llm.generate(prompts, params), strict=True):
                verdict = judge(model.reference(prompt, **settings), result.outputs)
                assert verdict.passes, (options, len(prompt), verdict)


@pytest.mark.parametrize(
    ("family", "batching"), [("gemma4_text", ALL), ("qwen3_5", ALL), ("t5", ALL), ("longt5", ALL), ("phi3", EQUAL)]
)
def test_each_kind_of_cache_is_batched(tiny, family, batching):
    assert str(LLM(tiny(family).name, backend="transformers")._engine.core.runner).endswith(batching)
    check_a_mixed_batch(tiny(family), family)


def test_padding_that_is_left_over_does_not_outgrow_the_context(tiny):
    model = tiny("mpt", like="gpt2", d_model=40, n_heads=2, n_layers=2, max_seq_len=96)
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (8, 30)]
    _, beside = model.llm.generate([[5] * 80, [6] * 61], params)
    assert beside.outputs == model.llm.generate([[6] * 61], params[1])[0].outputs


def test_a_short_source_does_not_switch_off_sparse_attention(tiny):
    model = tiny("bigbird_pegasus", like="bart", block_size=4, num_random_blocks=1, decoder_start_token_id=2)
    model.llm.generate([[5, 6]], max_tokens=1)
    assert_logprobs_match(model)


def test_rows_that_start_apart_share_a_forward_call_and_shed_their_padding(tiny):
    llm, calls = LLM(tiny("llama").name, backend="transformers", max_num_batched_tokens=50), []
    llm._engine.core.runner.model.register_forward_hook(
        lambda _, __, output: calls.append((len(output.logits), output.cache.get_seq_length()))
    )
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (5, 9, 9)]
    llm.generate([[5] * 50, [6] * 3, [7] * 4], params)
    assert calls == [(1, 50), (1, 51), (2, 4), (3, 52), (3, 53), (3, 54), *((2, width) for width in range(8, 13))]


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_each_token_is_read_once(tiny, family):
    llm, widths = LLM(tiny(family).name, backend="transformers"), []
    embedding = llm._engine.core.runner.model.get_decoder().embed_tokens
    embedding.register_forward_hook(lambda _, inputs, __: widths.append(inputs[0].shape[1]))
    llm.generate(PROMPT, max_tokens=4, ignore_eos=True)
    assert widths[1:] == [1, 1, 1]


def test_a_dtype_rounds_the_weights_as_on_cpu(tiny):
    ours, theirs = (LLM(tiny("llama").name, dtype="bfloat16", backend=backend) for backend in ("cpu", "transformers"))
    scores = [
        llm.score(PROMPT, " two fish")[0].outputs[0].cumulative_logprob for llm in (ours, theirs, tiny("llama").llm)
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    assert scores[0] != pytest.approx(scores[2], abs=1e-4)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(max(tensors))), "lacks the tensor"),
        (lambda folder: edit_json(folder / "config.json", hidden_size=80), "cannot load"),
        (lambda folder: edit_json(folder / "config.json", model_type="bert"), "does not generate text"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_folder_gets_one_line(tiny, tmp_path, damage, message):
    folder = tiny("stablelm", **FOREIGN["stablelm"][0]).copy(tmp_path).name
    damage(folder)
    with pytest.raises(LoadError, match=message) as caught:
        LLM(folder)
    assert "\n" not in str(caught.value)


def test_a_backend_that_cannot_do_it_says_which_can(tiny):
    with pytest.raises(LoadError, match="Use the transformers backend"):
        LLM(tiny("stablelm", **FOREIGN["stablelm"][0]).name, backend="cpu")
    with pytest.raises(InputError, match="Use the torch backend"):
        LLM(tiny("gpt2").name, backend="cpu", device="cuda")
    with pytest.raises(InputError, match=r"device is cuda:99, but PyTorch .* sees"):
        LLM(tiny("gpt2").name, device="cuda:99")


def test_without_the_torch_extra_each_feature_says_to_install_it(tiny):
    known, foreign = str(tiny("t5").name), str(tiny("stablelm", **FOREIGN["stablelm"][0]).name)
    calls = [["generate", known, "a", "--backend", name] for name in ("torch", "transformers")]
    calls += [
        ["generate", known, "a", "--device", "cuda"],
        ["generate", foreign, "a"],
        ["compare", known],
        ["compare", known, "--against", "http://127.0.0.1:9"],
    ]
    example = str(Path(__file__).parents[2] / "examples" / "offline_inference_enc_dec.py")
    script = f"""
import runpy, sys
sys.modules["torch"] = sys.modules["transformers"] = None
from samewise.cli import main
print(*map(main, {calls}))
runpy.run_path({example!r})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["1"] * len(calls)
    assert [line.endswith('pip install "samewise[torch]"') for line in done.stderr.splitlines()] == [True] * (
        len(calls) + 1
    )
