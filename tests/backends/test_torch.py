import os
import subprocess
import sys
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from samewise import LLM
from samewise.backends.torch.segments import Segment, Segments
from tests.models.test_families import VARIANTS, assert_logprobs_match
from tests.support.effort import cases, thorough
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


class Compiling:
    """Takes a kernel's place, and compiles what each launch would run."""

    def __init__(self, kernel, compiled):
        self.kernel, self.compiled = kernel, compiled

    def __getitem__(self, grid):
        return lambda *args, **options: self.compiled.append(self.kernel.warmup(*args, grid=grid, **options))


@pytest.mark.parametrize(
    ("capability", "dtype", "head_dim"),
    cases(
        [(90, torch.bfloat16, 80), (89, torch.float32, 256)],
        product((80, 89, 90), (torch.float32, torch.float16, torch.bfloat16), (80, 256, 512)),
    ),
    ids=str,
)
def test_the_triton_kernels_compile_for_a_gpu(capability, dtype, head_dim, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from samewise.backends.torch import triton_kernels as kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    target, compiled = triton.backends.compiler.GPUTarget("cuda", capability, 32), []
    # Triton keeps a target for each device's number.
    driver = SimpleNamespace(
        get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    monkeypatch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=driver))
    for name in ("matmul_kernel", "attention_kernel", "norm_kernel"):
        monkeypatch.setattr(kernels, name, Compiling(getattr(kernels, name), compiled))

    x, weights = torch.empty(3, 256, dtype=dtype), torch.empty(2, 128, 256, dtype=dtype)
    heads = torch.empty(1, 6, head_dim, dtype=dtype), torch.empty(1, 2, 16, 2, head_dim, dtype=dtype)
    segments = Segments([Segment(0, 1, 0, 1, [0])], torch.tensor)
    kernels.matmul(x, weights[0])
    kernels.grouped_matmul(x, weights, torch.tensor([0, 1, 3]), 2)
    kernels.attention(*heads, segments, 0.1, torch.empty(6, 9), True, 5, 50.0)
    kernels.attention(*heads, segments, 0.1, None, False)
    assert ["mma" in each.asm["ptx"] for each in compiled] == [dtype != torch.float32] * 4
    kernels.norm(torch.empty(3, 5000), torch.empty(5000), torch.empty(5000), 0.1, centred=True)
    for each in compiled:
        assert each.asm["cubin"]
        assert each.metadata.shared <= 99 * 1024  # An RTX 4090's or an L4's. An A100 and an H100 have more.
        assert f"sm_{capability}" in each.asm["ptx"]
        assert "tf32" not in each.asm["ptx"]


@thorough
@pytest.mark.parametrize(("minutes", "status", "counts"), [("5", 0, (4, 4, 0)), ("0", 1, (0, 0, 5))])
def test_the_gpu_check_runs_on_a_cpu_too_and_keeps_to_its_time(minutes, status, counts):
    flags = f"--device cpu --small --family t5 whisper --dtype float32 float16 --minutes {minutes}"
    command = [sys.executable, ROOT / "benchmarks" / "check_cuda.py", *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    assert tuple(map(done.stdout.count, ("| ok", "times transformers'", "not reached"))) == counts
