import os
import subprocess
import sys
from pathlib import Path

import pytest

from samewise import LLM
from tests.models.test_families import VARIANTS, assert_logprobs_match
from tests.support.effort import thorough
from tests.support.models import FAMILIES, edit_tensors

ROOT = Path(__file__).parents[2]
PROMPT, TARGET = "the red fish is one", " two fish and the red one"


def score(llm):
    return llm.score(PROMPT, TARGET)[0].outputs[0].cumulative_logprob


@pytest.mark.parametrize(("family", "config"), VARIANTS, ids=str)
def test_a_variant_gives_the_reference_in_chunks(tiny, family, config):
    model = tiny(family, **config)
    assert_logprobs_match(model, LLM(model.name, backend="torch", device="cpu", max_num_batched_tokens=64))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 3e-3), ("bfloat16", 3e-2)])
@pytest.mark.parametrize("family", FAMILIES)
def test_half_precision_rounds_more_than_the_weights_and_stays_close(tiny, family, dtype, tolerance):
    half, rounded = (
        score(LLM(tiny(family).name, backend=backend, device="cpu", dtype=dtype)) for backend in ("torch", "cpu")
    )
    assert half == pytest.approx(rounded, rel=tolerance)
    assert half != pytest.approx(rounded, rel=1e-6)


def test_t5s_residual_stream_may_pass_float16s_limit(tiny, tmp_path):
    model = tiny("t5").copy(tmp_path)
    edit_tensors(model.name, lambda tensors: tensors["encoder.block.0.layer.1.DenseReluDense.wo.weight"].mul_(50_000))
    assert score(LLM(model.name, backend="torch", device="cpu", dtype="float16")) == pytest.approx(
        score(model.llm), rel=3e-3
    )


def test_the_triton_kernels_under_the_interpreter():
    """In a process of their own, since Triton picks the interpreter at import.

    PyTorch's vector loops end in scalar ones, with other bits. Without them, each value is computed alike, as on a GPU.
    """
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", *ROOT.glob("tests/backends/interpreted/check_*.py")]
    variables = {**os.environ, "TRITON_INTERPRET": "1", "ATEN_CPU_CAPABILITY": "default"}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_the_triton_kernels_compile_for_an_h100(dtype, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from samewise.backends.torch import triton_kernels as kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def assembly(kernel, types, constants):
        constants = {**constants, "WIDEN": False} if "WIDEN" in kernel.arg_names else constants
        signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
        target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
        compiled = triton.compile(triton.compiler.ASTSource(kernel, signature, constants), target=target)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= 227 * 1024
        return compiled.asm["ptx"]

    types = dict.fromkeys(("x", "weight", "queries", "pages"), f"*{dtype}") | {
        "out": "*fp32",
        "bias": "*fp32",
        **dict.fromkeys(("tiles", "table", "bounds"), "*i64"),
        "epsilon": "fp32",
        "scale": "fp32",
    }
    heads = {"KV_HEADS": 3, "GROUP": 3, "HEAD_DIM": 80, "PADDED_DIM": 128, **kernels.ATTENTION_TILE}
    for ptx in (
        assembly(kernels.matmul_kernel, types, {**kernels.MATMUL_TILE, "bounds": None}),
        assembly(kernels.matmul_kernel, types, kernels.MATMUL_TILE),
        assembly(kernels.attention_kernel, types, {**heads, "CAUSAL": True, "CAP": 50.0}),
        assembly(kernels.attention_kernel, types, {**heads, "CAUSAL": False, "CAP": None, "bias": None}),
    ):
        assert "sm_90" in ptx
        assert "tf32" not in ptx
        assert ("mma" in ptx) == (dtype != "fp32")
    norm = {"WIDTH": 5000, "PADDED_WIDTH": 8192, "ROWS": 1, "CENTRED": dtype == "fp32"}
    assert "sm_90" in assembly(kernels.norm_kernel, types | {"x": "*fp32", "weight": "*fp32"}, norm)


@thorough
@pytest.mark.parametrize(("minutes", "status", "counts"), [("5", 0, (4, 4, 0)), ("0", 1, (0, 0, 5))])
def test_the_gpu_check_runs_on_a_cpu_too_and_keeps_to_its_time(minutes, status, counts):
    flags = f"--device cpu --small --family t5 whisper --dtype float32 float16 --minutes {minutes}"
    command = [sys.executable, ROOT / "benchmarks" / "check_cuda.py", *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    assert tuple(map(done.stdout.count, ("| ok", "times transformers'", "not reached"))) == counts
