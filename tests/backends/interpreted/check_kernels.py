"""The Triton kernels against the plain ones. test_torch.py runs this file with TRITON_INTERPRET=1."""

from functools import partial

import pytest
import torch

from samewise.backends.torch import plain_kernels, triton_kernels
from samewise.backends.torch.segments import Segment, Segments
from samewise.backends.torch_transfers import upload

SEND = partial(upload, device=torch.device("cpu"))
DTYPES = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)]
)


@DTYPES
@pytest.mark.parametrize(("rows", "columns", "k"), [(1, 1, 1), (33, 65, 130), (5, 200, 64)])
def test_a_product(dtype, tolerance, rows, columns, k):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, k).to(dtype), torch.randn(columns, k).to(dtype)
    found = triton_kernels.matmul(x, weight)
    torch.testing.assert_close(found, plain_kernels.matmul(x, weight), atol=1e-4, rtol=1e-5)
    assert torch.equal(found[-1:], triton_kernels.matmul(x[-1:], weight))


def test_a_product_for_each_group_of_rows():
    torch.manual_seed(0)
    given = torch.randn(37, 70), torch.randn(4, 65, 70), torch.tensor([0, 3, 3, 36, 37]), 33
    found, expected = (kernels.grouped_matmul(*given) for kernels in (triton_kernels, plain_kernels))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("rows", "width"), [(1, 2), (70, 41), (3, 5000)])
@pytest.mark.parametrize(("has_weight", "centred"), [(False, False), (True, False), (True, True)])
def test_a_norm(rows, width, has_weight, centred):
    torch.manual_seed(0)
    x = torch.randn(rows, width + 1)[:, 1:] + 3
    rest = torch.randn(width) if has_weight else None, torch.randn(width) if centred else None, 0.1
    found = triton_kernels.norm(x, *rest, centred=centred)
    torch.testing.assert_close(found, plain_kernels.norm(x, *rest, centred=centred), atol=1e-5, rtol=1e-5)
    assert torch.equal(found[-1:], triton_kernels.norm(x[-1:], *rest, centred=centred))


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
        kernels.attention(queries, pool[:, 1], Segments(segments, SEND), 0.3, bias, causal)
        for kernels in (triton_kernels, plain_kernels)
    )
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)
    assert found.isnan().any(2).any(1).nonzero().flatten().tolist() == ([19] if causal else list(range(1, 20)))
    alone = triton_kernels.attention(
        queries[5:6],
        pool[:, 1],
        Segments([Segment(0, 1, 21, 22 if causal else 36, [1, 6, 2])], SEND),
        0.3,
        bias,
        causal,
    )
    torch.testing.assert_close(alone, found[5:6], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("causal", [True, False])
def test_attention_with_a_window_and_a_cap(causal):
    torch.manual_seed(0)
    given = torch.randn(70, 2, 16), torch.randn(5, 2, 16, 1, 16), Segments([Segment(0, 70, 0, 70, range(5))], SEND)
    found, expected = (
        kernels.attention(*given, 0.9, None, causal, 9, 2.0) for kernels in (triton_kernels, plain_kernels)
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
