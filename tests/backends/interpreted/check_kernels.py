"""The Triton kernels against the plain ones. test_torch.py runs this file with TRITON_INTERPRET=1."""

import numpy as np
import pytest
import torch

from samewise import LLM
from samewise.backends.torch import plain_kernels, runner, triton_kernels
from samewise.backends.torch.forward_batch import Segment, Segments

CPU = torch.device("cpu")
DTYPES = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)]
)


@pytest.fixture(autouse=True)
def same_sums_for_every_row(monkeypatch):
    """The interpreter's `dot` is NumPy's, whose BLAS on some processors sums a tile's rows in different orders."""
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: np.einsum("ik,kj", a.astype(dtype), b.astype(dtype)))


@DTYPES
@pytest.mark.parametrize(("rows", "columns", "k"), [(1, 1, 1), (33, 65, 130), (5, 200, 64)])
def test_a_product(dtype, tolerance, rows, columns, k):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, k).to(dtype), torch.randn(columns, k).to(dtype)
    found = triton_kernels.matmul(x, weight)
    torch.testing.assert_close(found, plain_kernels.matmul(x, weight), atol=1e-4, rtol=1e-5)
    assert torch.equal(found[-1:], triton_kernels.matmul(x[-1:], weight))


@DTYPES
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("group", "head_dim", "has_bias"), [(1, 10, True), (3, 32, False)])
def test_attention_over_pages_that_hold_nan_where_unwritten(dtype, tolerance, causal, group, head_dim, has_bias):
    torch.manual_seed(0)
    segments = [Segment(0, 1, 40, 41, [5, 0, 3]), Segment(1, 19, 17, 36, [1, 6, 2]), Segment(20, 1, 0, 1, [4])]
    pool = torch.full((7, 3, 2, 16, 2, head_dim), torch.nan, dtype=dtype)
    for segment in segments:
        for key in range(segment.keys):
            pool[segment.pages[key // 16], 1, :, key % 16].normal_()
    # The last value of the long segment is bad: only the queries that see it may suffer.
    pool[2, 1, 1, 3, 0, 0] = torch.inf
    queries, bias = torch.randn(21, 2 * group, head_dim).to(dtype), torch.randn(2 * group, 9) if has_bias else None
    found, expected = (
        kernels.attention(queries, pool[:, 1], Segments(segments, CPU), 0.3, bias, causal)
        for kernels in (triton_kernels, plain_kernels)
    )
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)
    assert found.isnan().any(2).any(1).nonzero().flatten().tolist() == ([19] if causal else list(range(1, 20)))
    alone = triton_kernels.attention(
        queries[5:6], pool[:, 1], Segments([Segment(0, 1, 21, 22 if causal else 36, [1, 6, 2])], CPU), 0.3, bias, causal
    )
    torch.testing.assert_close(alone, found[5:6], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("causal", [True, False])
def test_attention_with_a_window_and_a_cap(causal):
    torch.manual_seed(0)
    given = torch.randn(70, 2, 16), torch.randn(5, 2, 16, 1, 16), Segments([Segment(0, 70, 0, 70, range(5))], CPU)
    found, expected = (
        kernels.attention(*given, 0.9, None, causal, 9, 2.0) for kernels in (triton_kernels, plain_kernels)
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("family", ["t5", "llama", "mistral"])  # Mistral's window is shorter than the prompt.
def test_a_whole_model(tiny, monkeypatch, family):
    monkeypatch.setattr(runner, "kernels_for", lambda device: triton_kernels)
    tiny(family).check(
        list(range(5, 40)), LLM(tiny(family).name, backend="torch", device="cpu"), num_beams=2, max_new_tokens=4
    )
