"""A GGUF file is the dense model with its weights dequantized in float32."""

import json
import logging
import random

import numpy as np
import pytest
import torch
import transformers as hf

from samewise import LLM, InputError, _native
from tests.backends.test_cpu import runner_of
from tests.support.adapters import save_adapter
from tests.support.drafts import draft_at_random
from tests.support.gguf_files import PACKED_KINDS, PROMPTS, SIZES, WIDE, bits_of, save_gguf

GEMMA = {**SIZES["llama"], "query_pre_attn_scalar": 24, "num_hidden_layers": 6, "layer_types": None}
GATED = {**SIZES["t5"], "feed_forward_proj": "gated-gelu"}
# As in Q4_K_M, the values differ from the queries and keys. Here the gate also differs from its other half.
MIXED = {"attn_q": "Q4_K", "attn_k": "Q4_K", "attn_v": "Q6_K", "attn_output": "F16", "ffn_gate": "IQ4_XS"}
MIXED |= {"ffn_up": "Q5_K", "ffn_down": "Q5_0", "token_embd": "Q6_K", "output": "BF16"}


def mixed(name):
    return MIXED[name.split(".")[-2]]


@pytest.fixture(scope="module")
def quantized(tiny, tmp_path_factory):
    return save_gguf(tiny("llama", **WIDE), tmp_path_factory.mktemp("mixed"), mixed)


@pytest.mark.parametrize("kind", [*PACKED_KINDS, "F16", "BF16", mixed])
def test_each_type_gives_the_dense_bits_on_each_instruction_set(tiny, tmp_path, monkeypatch, kind):
    has_small_blocks = kind in ("Q8_0", "Q4_0", "Q5_0", "IQ4_NL")
    model = save_gguf(tiny("llama", **SIZES["llama"] if has_small_blocks else WIDE), tmp_path, kind)
    expected, rounded = bits_of(model.dense.llm), bits_of(LLM(model.name, quantization="int8"))
    assert rounded != expected
    for index, name in enumerate(_native.instruction_sets()):
        monkeypatch.setenv("SAMEWISE_ISA", name)
        llm = LLM(model.name, threads=1 + index % 2)
        assert bits_of(llm, together=index % 2) == expected
        assert bits_of(LLM(model.name, quantization="int8"), together=not index % 2) == rounded
    if kind in PACKED_KINDS:
        assert runner_of(llm).storage == [kind]
    model.check(PROMPTS[1], max_new_tokens=6)


@pytest.mark.parametrize("kind", PACKED_KINDS)
def test_int8_keeps_the_weights_and_stays_close(tiny, tmp_path, kind):
    model = save_gguf(tiny("llama", **WIDE), tmp_path, kind)
    llm = LLM(model.name, quantization="int8")
    assert runner_of(llm).weight_bytes == runner_of(model.llm).weight_bytes < 1.15 * model.name.stat().st_size
    exact, rounded = (
        np.array([each[token].logprob for each, token in zip(out.logprobs, out.token_ids, strict=True)])
        for engine in (model.llm, llm)
        for out in engine.score(PROMPTS[0], PROMPTS[2])[0].outputs
    )
    assert 0 < np.abs(exact - rounded).mean() < 0.1 * exact.std()


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {**SIZES["llama"], "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("llama", {**SIZES["llama"], "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e4}}),
        ("mistral", {**SIZES["llama"], "sliding_window": None}),
        ("qwen2", {**SIZES["llama"], "use_sliding_window": False}),
        ("qwen3", {**SIZES["llama"], "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6}}),
        ("gemma3_text", GEMMA),
        ("gpt2", SIZES["gpt2"]),
        ("t5", {**SIZES["t5"], "num_decoder_layers": 1}),
        ("umt5", SIZES["t5"]),
    ],
)
def test_each_family(tiny, tmp_path, family, config):
    def kinds(name):
        return {"attn_output": "F32", "ffn_down": "Q4_1", "ffn_up": "F16"}.get(name.split(".")[-2], "Q5_0")

    model = save_gguf(tiny(family, **config), tmp_path, kinds, pre="qwen2" if "qwen" in family else "gpt-2")
    assert bits_of(model.llm) == bits_of(model.dense.llm)
    model.check(PROMPTS[2], max_new_tokens=5, num_beams=2, eos_token_id=1)
    for backend in ("torch", "transformers"):
        model.check(PROMPTS[1], LLM(model.name, backend=backend), max_new_tokens=4, eos_token_id=1)


def test_a_t5_with_a_gate_and_its_own_head_does_not_scale_its_output(tiny, tmp_path):
    flan = tiny("t5", **GATED, tie_word_embeddings=False).copy(tmp_path)
    flan.theirs.lm_head.weight = torch.nn.Parameter(flan.theirs.shared.weight.flip(0))
    flan.theirs.save_pretrained(flan.name)
    model = save_gguf(flan, tmp_path)
    assert not model.theirs.config.scale_decoder_outputs
    assert bits_of(model.llm) == bits_of(model.dense.llm)


def test_transformers_reads_the_file_as_the_same_model(quantized):
    theirs = hf.AutoModelForCausalLM.from_pretrained(quantized.name.parent, gguf_file="model.gguf", dtype=torch.float32)
    assert all(map(torch.equal, theirs.parameters(), quantized.theirs.parameters()))


def test_rope_freqs_scale_the_frequencies_as_llama_3_does(tiny, tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
    original = tiny("llama", **SIZES["llama"], rope_parameters=rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0})
    divisors = (1e4 ** -(torch.arange(0, 24, 2) / 24) / original.theirs.model.rotary_emb.inv_freq).numpy()
    model = save_gguf(original, tmp_path, edit=lambda writer: writer.add_tensor("rope_freqs.weight", divisors))
    without = save_gguf(original, tmp_path, name="without.gguf")
    expected, ours, unscaled, theirs = (
        llm.score(PROMPTS[0], PROMPTS[2])[0].outputs[0].cumulative_logprob
        for llm in (model.dense.llm, model.llm, without.llm, LLM(model.name, backend="transformers"))
    )
    assert ours == pytest.approx(expected, rel=1e-5) == theirs
    assert unscaled != pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("kind", ["Q4_1", "Q2_K", "MXFP4"])
def test_other_types_are_expanded_with_a_line_on_the_cost(tiny, tmp_path, caplog, kind):
    model = save_gguf(tiny("llama", **WIDE), tmp_path, lambda name: kind if "ffn" in name else "Q8_0")
    with caplog.at_level(logging.WARNING, "samewise"):
        assert bits_of(model.llm) == bits_of(model.dense.llm)
    assert f"3 layers in {kind}, which has no kernel. Expanded to float32, they take up to 2 MB" in caplog.text


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantization": "int4"}])
def test_rounding_the_weights_again_starts_from_the_dequantized_ones(quantized, options):
    assert bits_of(LLM(quantized.name, **options)) == bits_of(LLM(quantized.dense.name, **options))


def test_an_adapter_is_merged_into_the_layers_that_it_changes(quantized, tmp_path, caplog):
    adapter = save_adapter(quantized.dense, tmp_path, target_modules=["q_proj", "up_proj"])
    llm = LLM(quantized.name, adapter=str(tmp_path))
    assert "in Q4_K that the adapter changes" in caplog.text
    assert {"Q4_K", "Q6_K", "IQ4_XS", "float32"} < set(runner_of(llm).storage)
    assert bits_of(llm) == bits_of(LLM(quantized.dense.name, adapter=str(tmp_path)))
    adapter.check(PROMPTS[1], llm, max_new_tokens=5)


@pytest.mark.skipif("avx2" not in _native.instruction_sets(), reason="Drafts are off on this processor.")
@pytest.mark.parametrize("drafts_for_itself", [False, True])
def test_a_file_can_be_the_draft(quantized, drafts_for_itself, monkeypatch):
    draft_at_random(monkeypatch, random.Random(0), ngrams=False)
    target = quantized if drafts_for_itself else quantized.dense
    llm = LLM(target.name, speculative_config={"model": str(quantized.name)})
    settings = {"max_tokens": 30, "ignore_eos": True, "logprobs": 1, "temperature": 1, "seed": 3}
    assert llm.generate("one", **settings)[0].outputs == target.llm.generate("one", **settings)[0].outputs
    assert llm.get_draft_stats().accepted_tokens > 10


def test_updates_are_refused_by_name_and_sleep_keeps_the_weights(quantized):
    llm = LLM(quantized.name)
    with pytest.raises(InputError, match="stored as GGUF, and takes no updates of its weights"):
        llm.update_weights(quantized.theirs.state_dict())
    with pytest.raises(InputError, match="Sleep at level 1"):
        llm.sleep(2)
    llm.sleep()
    llm.wake_up()
    assert bits_of(llm) == bits_of(quantized.llm)


def test_a_batch_file_resumes_only_with_the_same_file(quantized, run, tmp_path):
    source, target = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("\n".join(PROMPTS[:2]))
    assert run("batch", quantized.name, "-i", source, "-o", target, "--max-tokens", "4")[0] == 0
    expected = [result.outputs[0].text for result in quantized.llm.generate(PROMPTS[:2], max_tokens=4)]
    assert [json.loads(line)["generated_text"] for line in target.read_text().splitlines()] == expected
    other = save_gguf(quantized.dense, tmp_path, "Q8_0")
    status, _, error = run("batch", other.name, "-i", source, "-o", target, "--max-tokens", "4")
    assert status == 2
    assert "model" in error


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_compare_says_what_the_file_costs(tiny, run, tmp_path, family):
    original = tiny(family, **SIZES[family])
    model = save_gguf(original, tmp_path, "Q4_0")
    call = "compare", model.name, "--prompt", PROMPTS[1], "--max-tokens", "6"
    status, printed, _ = run(*call)
    assert status == 0
    assert "--original" in printed

    [cell] = json.loads(run(*call, "--original", original.name, "--json")[1])["cells"]
    ids, answer = original.tokenizer(PROMPTS[1]).input_ids, original.reference(PROMPTS[1], max_new_tokens=6)
    tokens, source = ([0], ids) if family == "t5" else (ids, None)
    tokens = tokens + answer.outputs[0].token_ids
    ours, theirs = (each.logprobs(tokens[:-1], source) for each in (model, original))
    counted = len(tokens if source else ids) - 1
    assert cell["distance"] == pytest.approx(
        {
            "tokens": len(tokens) - 1,
            "mean_kl_divergence": torch.kl_div(ours, theirs, 0, log_target=True).sum(-1).mean().item(),
            "max_kl_divergence": torch.kl_div(ours, theirs, 0, log_target=True).sum(-1).max().item(),
            "same_likeliest": (ours.argmax(-1) == theirs.argmax(-1)).double().mean().item(),
            "perplexity": (-ours[range(counted), tokens[1 : counted + 1]]).mean().exp().item(),
            "original_perplexity": (-theirs[range(counted), tokens[1 : counted + 1]]).mean().exp().item(),
        },
        rel=2e-3,
    )
    printed = run(*call, "--original", original.name)[1]
    assert f"Equal answers:        {cell['matches']} of 1" in printed
    assert f"Perplexity:           {cell['distance']['perplexity']:.2f}" in printed
    status, _, error = run(*call, "--original", tiny("gpt2").name)
    assert status == 2
    assert "has other layers than" in error
