"""The torch backend's steps on fake tensors, which have shapes and no values, so that waiting for one raises.

The meta device stands for the GPU, since a PyTorch without CUDA cannot index even a fake CUDA tensor.
"""

from contextlib import ExitStack
from itertools import count, islice
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from samewise._native import SamplerParams
from samewise.backends import torch_support
from samewise.backends.runner import EncodedSource, Source, StepPlan, pages_for, placeholder
from samewise.backends.torch import runner as torch_runner
from samewise.backends.torch.forward_batch import bucket_of
from samewise.backends.weight_schema import open_checked
from samewise.settings.options import RunOptions
from tests.support.effort import cases
from tests.support.models import ALL_FAMILIES

pytest.importorskip("triton")
from samewise.backends.torch import triton_kernels

EVERY_RULE = SamplerParams(
    **dict.fromkeys(("prompt", "all_stop_token_ids", "forced_eos", "suppress_tokens", "allowed_token_ids"), (1, 2)),
    **dict.fromkeys(("repetition_penalty", "frequency_penalty", "temperature", "top_p", "min_p"), 0.5),
    **dict.fromkeys(("no_repeat_ngram_size", "min_tokens", "top_k", "num_candidates", "logprobs"), 2),
    **dict.fromkeys(("do_sample", "is_beam_search", "renormalize_logits", "computes_logprobs"), True),
    logit_bias=[(3, 1.0)],
    max_tokens=2,
)


class Recorder(TorchFunctionMode):
    """Every call on tensors and every kernel's launch. It refuses a copy that would wait for the device."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, _, args=(), kwargs=None):
        result = function(*args, **(kwargs := kwargs or {}))
        if (name := getattr(function, "__name__", "")) in ("to", "copy_", "cpu", "cuda"):
            source = args[1] if name == "copy_" else args[0]
            assert source.device == result.device or kwargs.get("non_blocking"), f"{name} waits"
        assert not (name in ("tensor", "as_tensor") and result.is_meta), f"{name} waits"
        if name in ("__getitem__", "__setitem__") and args[0].is_meta:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            assert not any(isinstance(each, list) or getattr(each, "is_cpu", False) for each in indices), "it waits"
        self.calls.append((name, args, kwargs, result))
        return result

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self.calls.append(("launch", (grid, *args), kwargs, None))


def as_captured(calls):
    """A graph holds each call's numbers, and the address of each tensor that no earlier call of its own has made."""
    made = {}

    def describe(value, is_result=False):
        if not isinstance(value, torch.Tensor):
            return value
        assert value.is_meta
        memory = value.untyped_storage()._cdata
        made.setdefault(memory, len(made) if is_result else f"at {memory}")
        return made[memory], value.storage_offset(), tuple(value.shape), value.stride(), value.dtype

    return [
        (name, tree_map(describe, (args, kwargs)), tree_map(lambda each: describe(each, True), result))
        for name, args, kwargs, result in calls
    ]


@pytest.fixture
def on_fake_gpu(monkeypatch):
    """Gives a model's runner, and a function that submits a plan and returns the calls of its decoder."""
    recorder = Recorder()
    for name in ("matmul_kernel", "norm_kernel", "attention_kernel"):
        monkeypatch.setattr(triton_kernels, name, recorder)
    monkeypatch.setattr(torch_runner, "kernels_for", lambda _: triton_kernels)
    monkeypatch.setattr(torch_support, "count_pages", lambda *_: 1000)

    def load(model):
        spec, decoded = model.llm._spec, []

        def decode(ops):
            start, hidden = len(recorder.calls), spec.family.decode(ops)
            decoded.append(recorder.calls[start:])
            return hidden

        def submit(plan):
            with recorder:
                assert runner.submit(plan).has_tokens_on_device
            return as_captured(decoded[-1])

        family = SimpleNamespace(dims=spec.dims, encode=spec.family.encode, decode=decode, logits=spec.family.logits)
        modes.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        with open_checked(spec.checkpoint, spec.family) as tensors, monkeypatch.context() as patch:
            patch.setattr(torch_runner.TorchStep, "collect", lambda _: [])  # The trial step has no values either.
            runner = torch_runner.TorchRunner(family, tensors, RunOptions(device="meta"))
        return runner, submit

    with ExitStack() as modes:
        yield load


def plan_for(runner, has_encoder, spans, beams=1):
    """Each span is its first position and its tokens. So many neighbours share a source."""
    plan, layout, numbers, source = StepPlan(), runner.layout, count(len(spans)), None

    def pages(length):
        return list(islice(numbers, pages_for(length) * len(layout.windows)))

    for index, (start, tokens) in enumerate(spans):
        if has_encoder and index % beams == 0:
            source = EncodedSource(index, 9 + start, pages(9 + start))
            plan.encoder.add_source(Source([5] * source.length), source)
        states = list(islice(numbers, layout.state_pages * (2 if start else 1)))
        plan.decoder.add(index, start, tokens, pages(start + len(tokens)), source, None, states, index == 1)
        row = len(plan.decoder.tokens.values) - 1
        plan.samples.add(row, [EVERY_RULE, SamplerParams()][index % 2], [4] * (index % 3) + tokens[-1:])
        plan.samples.add(row, EVERY_RULE, [], mask=bytes(100), target=[-1, 3][index % 2])
    plan.copy_from.append(0)
    plan.copy_to.append(1)
    return plan


@pytest.mark.parametrize("family", cases(["t5", "gemma4_text", "qwen3_5_text", "qwen3_moe"], ALL_FAMILIES))
def test_no_step_waits_and_decode_steps_of_one_bucket_make_the_same_calls(tiny, on_fake_gpu, family):
    model = tiny(family)
    has_encoder = model.llm.model_info.is_encoder_decoder
    runner, submit = on_fake_gpu(model)
    submit(plan_for(runner, has_encoder, [(0, [5, 6, 7]), (20, [8])]))
    first = submit(plan_for(runner, has_encoder, [(3 + 7 * row, [5 + row]) for row in range(5)]))
    second = submit(plan_for(runner, has_encoder, [(200 - row, [placeholder(row)]) for row in range(8)], beams=4))
    assert sum(name == "launch" for name, *_ in first) > 10
    assert first == second


def test_the_buckets_are_few_and_waste_little():
    buckets = [bucket_of(rows) for rows in range(1, 257)]
    assert len(set(buckets)) == 35
    assert all(0 <= bucket - rows < min(rows, 8) for rows, bucket in enumerate(buckets, 1))
