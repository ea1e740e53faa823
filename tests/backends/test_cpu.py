import os
from array import array
from functools import reduce

import numpy as np
import pytest
import torch

from samewise import LLM, GenerationError, InputError, LoadError, _native
from samewise._native import SamplerParams
from samewise.backends import machine
from samewise.backends.cpu.runner import CpuRunner
from samewise.backends.runner import EncodedSource
from tests.support.engines import inspect
from tests.support.models import ALL_FAMILIES, edit_json, edit_tensors
from tests.support.plans import SampleRequest, Span, plan_of


def runner_of(llm):
    return inspect(llm, lambda core: core.runner)


@pytest.mark.parametrize("exact_in", ["float32", "bfloat16", "float16"])
def test_auto_stores_float32_files_in_the_narrowest_lossless_type(tiny, tmp_path, exact_in):
    model = tiny("llama").copy(tmp_path)
    edit_tensors(model.name, lambda tensors: [t.copy_(t.to(getattr(torch, exact_in))) for t in tensors.values()])
    assert runner_of(model.llm).storage == [exact_in]
    wide = LLM(model.name, dtype="float32")
    assert model.llm.generate("one", logprobs=3)[0].outputs == wide.generate("one", logprobs=3)[0].outputs


def test_an_instruction_set_that_is_lacking_is_an_error(tiny, monkeypatch):
    monkeypatch.setenv("SAMEWISE_ISA", "neon" if "avx2" in _native.instruction_sets() else "avx2")
    with pytest.raises(InputError, match=r"runs only .*portable"):
        LLM(tiny("gpt2").name)


def test_another_librarys_flush_to_zero_changes_no_bit(tiny):
    expected = tiny("t5").llm.generate("one", logprobs=3)[0].outputs
    torch.set_flush_denormal(True)
    try:
        assert LLM(tiny("t5").name).generate("one", logprobs=3)[0].outputs == expected
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize(
    ("affinity", "files", "cores"),
    [
        (1, {}, 1),
        (8, {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 8),
        (8, {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "150000 100000"}, 1),
        (
            8,
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            3,
        ),
    ],
)
def test_threads_follow_the_affinity_and_the_quota(tmp_path, monkeypatch, affinity, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.usable_cores(tmp_path) == cores


SOURCE = Span(0, 0, [5], [0])
SPAN = Span(1, 0, [5], [1], EncodedSource(0, 1, [0]))
SOUND = {"encoder": [SOURCE], "decoder": [SPAN], "samples": [SampleRequest(0, SamplerParams(), [])]}


@pytest.mark.parametrize(
    "plan",
    [
        {"copies": [(0, 1 << 24)]},
        {"encoder": [SOURCE._replace(tokens=[5] * 17)]},
        {"encoder": [SOURCE._replace(tokens=[5] * 257, pages=[0] * 17)]},
        {"decoder": [SPAN._replace(tokens=[-1])]},
        {"decoder": [SPAN._replace(tokens=[1 << 20])]},
        {"decoder": [SPAN._replace(tokens=[])]},
        {"decoder": [SPAN._replace(start=16)]},
        {"decoder": [SPAN._replace(start=(1 << 31) - 1)]},
        {"decoder": [SPAN._replace(pages=[-1])]},
        {"decoder": [SPAN._replace(source=None)]},
        {"decoder": [SPAN._replace(source=EncodedSource(0, 17, [0]))]},
        {"decoder": [SPAN], "samples": [SampleRequest(1, SamplerParams(), [])]},
        {"decoder": [SPAN], "samples": [SampleRequest(0, None, [])]},
        {"decoder": [SPAN], "samples": [SampleRequest(0, SamplerParams(), [], target=1 << 20)]},
        {"decoder": [SPAN], "samples": [SampleRequest(0, SamplerParams(), [], mask=b"x")]},
        {"decoder": [SPAN], "samples": [SampleRequest(0, SamplerParams(repetition_penalty=2.0), [-5])]},
        {"decoder": [SPAN], "samples": [SampleRequest(0, SamplerParams(allowed_token_ids=[1 << 20]), [])]},
    ],
)
def test_the_bindings_refuse_a_plan_that_reaches_out_of_bounds(tiny, plan):
    runner, plan = runner_of(LLM(tiny("bart").name)), plan_of(**plan)
    with pytest.raises((ValueError, TypeError)):
        runner.execute(plan)
    assert len(runner.execute(plan_of(**SOUND))) == 1


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("copy_from", array("i", [0])),
        ("decoder", "x"),
        ("decoder.starts", array("i")),
        ("decoder.starts", array("f", [0])),
        ("decoder.starts", [0]),
        ("decoder.tokens.offsets", array("i", [0, 2])),
        ("decoder.tokens.offsets", array("i", [-1, 1])),
        ("decoder.pages.offsets", array("i", [1, 0])),
        ("encoder.pages.offsets", array("i")),
        ("samples.masks", []),
        ("samples.beam_scores", array("d", [0])),
        ("samples.outputs.offsets", array("i", [0, 1])),
    ],
)
def test_the_bindings_refuse_arrays_that_do_not_fit_each_other(tiny, field, value):
    runner, plan = runner_of(LLM(tiny("bart").name)), plan_of(**SOUND)
    *path, name = field.split(".")
    setattr(reduce(getattr, path, plan), name, value)
    with pytest.raises((ValueError, TypeError)):
        runner.execute(plan)


def test_the_bindings_refuse_weights_that_do_not_fit():
    matrix = _native.Matrix(_native.Device("portable", 1), 4, 3, _native.Storage.float32, False)
    fits = np.zeros((2, 3), "f")
    for arrays in [[], [fits], [fits] * 3, [np.zeros((4, 2), "f")], [np.zeros((4, 3), "H")]]:
        with pytest.raises(ValueError, match="weights"):
            matrix.fill([(each, _native.Storage.float32) for each in arrays])
    for first, out in [(3, fits), (-1, fits), (0, np.zeros((2, 4), "f"))]:
        with pytest.raises(ValueError, match="weights"):
            matrix.unpack(first, out)


@pytest.mark.parametrize("spread", [0, 1e-6, 1e-3, 1e20])
def test_screening_keeps_ties_and_overflows_and_stops_where_it_does_not_pay(tiny, tmp_path, spread):
    model = tiny("llama", vocab_size=3000).copy(tmp_path)

    def nearly_tie(tensors):
        head = tensors["lm_head.weight"]
        head.copy_(head[0] + spread * head)

    edit_tensors(model.name, nearly_tie)
    settings = {"max_tokens": 100, "ignore_eos": True, "no_repeat_ngram_size": 1}
    expected = LLM(model.name, enable_vocabulary_screening=False).generate("one", **settings)[0].outputs
    assert model.llm.generate("one", **settings)[0].outputs == expected
    assert runner_of(model.llm).num_screened == 0


def test_screening_gives_a_tie_to_the_lowest_id(tiny, tmp_path):
    model = tiny("llama", vocab_size=3000).copy(tmp_path)
    edit_tensors(model.name, lambda tensors: tensors["lm_head.weight"][1500:].copy_(tensors["lm_head.weight"][:1500]))
    [output] = model.llm.generate("one", max_tokens=50, ignore_eos=True)[0].outputs
    assert max(output.token_ids) < 1500
    assert runner_of(model.llm).num_screened >= 50 or not runner_of(model.llm).memory_bound_tokens


@pytest.mark.parametrize(("quantization", "tolerance"), [("int8", 0.1), ("int4", 0.8)])
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_quantization_stays_near_float32(tiny, family, quantization, tolerance):
    model, ids = tiny(family), list(range(5, 45))
    with LLM(model.name, quantization=quantization) as llm:
        assert quantization in runner_of(llm).storage
        rounded, exact = (each.score([ids], [ids[::-1]])[0].outputs[0] for each in (llm, model.llm))
    errors = [
        abs(a[t].logprob - b[t].logprob) for t, a, b in zip(ids[::-1], rounded.logprobs, exact.logprobs, strict=True)
    ]
    # mT5 alone does not scale its output down, so its logits, and their errors, are that much larger.
    scale = model.theirs.config.d_model**0.5 if family == "mt5" else 1
    # Rounding to bfloat16 too moves these random models so many times as far as the others.
    scale *= {"qwen3_5_text": 5, "t5gemma": 1.6, "ministral3": 1.2}.get(family, 1)
    assert 0 < np.mean(errors) / scale < tolerance


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_quantization_does_not_hide_a_weight_that_is_not_finite(tiny, tmp_path, quantization, bad):
    model = tiny("llama").copy(tmp_path)
    edit_tensors(model.name, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"][3, 3].fill_(bad))
    with pytest.raises(GenerationError, match="not finite"):
        LLM(model.name, quantization=quantization).generate("one")


def test_int8_is_refused_on_the_other_backends(tiny):
    with pytest.raises(InputError, match="Only the cpu backend has int8"):
        LLM(tiny("gpt2").name, quantization="int8", backend="torch")


@pytest.mark.parametrize(
    ("gigabytes", "words"),
    [
        (
            9,
            r"take 13.3 GB, .* 9.0 GB in all.* fit with quantization int8 \(6.6 GB\) or quantization int4 \(3.7",
        ),
        (2, "Even in int4 they take 3.7 GB"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_looked_for(
    tiny, tmp_path, monkeypatch, gigabytes, words
):
    model = tiny("llama").copy(tmp_path)
    sizes = {"hidden_size": 4096, "intermediate_size": 12800, "num_hidden_layers": 32, "head_dim": 1024}
    edit_json(model.name / "config.json", **sizes)
    (model.name / "model.safetensors").unlink()
    monkeypatch.setattr(machine, "usable_memory", lambda: gigabytes * 10**9)
    with pytest.raises(LoadError, match=words):
        LLM(model.name)


def test_a_file_that_is_replaced_while_it_loads_is_read_as_it_was(tiny, tmp_path, monkeypatch):
    model, other = (tiny("llama").copy(tmp_path / name) for name in ("model", "other"))
    edit_tensors(other.name, lambda tensors: tensors["lm_head.weight"].neg_())
    load = CpuRunner.__init__

    def replace_and_load(*arguments):
        (other.name / "model.safetensors").replace(model.name / "model.safetensors")
        load(*arguments)

    monkeypatch.setattr(CpuRunner, "__init__", replace_and_load)
    with LLM(model.name) as llm:
        monkeypatch.undo()
        tiny("llama").check("one fish", llm, max_new_tokens=8)


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize(
    ("family", "config"), [("t5", {}), ("mistral", {"sliding_window": 550, "max_position_embeddings": 700})]
)
def test_threads_that_share_a_long_sequences_keys_change_no_bit(tiny, family, config, quantization):
    """Few heads and 512 keys or more. T5 has a bias, and its long side must be the decoder's for that to count."""
    tokens = np.random.default_rng(0).integers(4, 60, 610).tolist()
    prompt = {"encoder_prompt": tokens, "decoder_prompt": [0, *tokens]} if family == "t5" else tokens
    found = []
    for threads in (1, 2, 3, 5):
        with LLM(tiny(family, **config).name, threads=threads, quantization=quantization) as llm:
            [result] = llm.generate([prompt], max_tokens=20, ignore_eos=True, logprobs=3)
        found.append(result.outputs[0].logprobs)
    assert len(found[0]) == 20
    assert found[1:] == found[:1] * 3


def test_available_memory_is_the_least_of_the_machines_and_the_containers(tmp_path):
    files = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n", "proc/self/cgroup": "0::/\n"}
    group = {"sys/fs/cgroup/memory.max": "5000000\n", "sys/fs/cgroup/memory.stat": "anon 1000000\nfile 3000000\n"}
    for some, available in ((files, 8000 * 1024), (group, 4_000_000)):
        for name, text in some.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        assert machine.available_memory(tmp_path) == available
