"""What the backends on PyTorch make of a GPU, given what `torch.cuda` would say of two cards."""

from contextlib import nullcontext

import pytest
import torch

from samewise import LLM, InputError
from samewise.backends import torch_support
from samewise.backends.torch.runner import TorchRunner
from samewise.settings.options import read_options

GB, PAGE = 10**9, 10**6
STEP = 2**30 + 2048 * 2**18


@pytest.fixture
def second_card(monkeypatch):
    """It is this thread's, and has 60 of its 80 GB free beside 10 GB of our weights."""
    answers = {"device_count": 2, "current_device": 1, "mem_get_info": (60 * GB, 80 * GB), "device": nullcontext()}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    return torch.device("cuda", 1)


def pages(device, **options):
    return torch_support.count_pages(device, read_options(options), PAGE, 10 * GB)


def test_cuda_means_the_callers_card_on_every_thread(second_card):
    assert torch_support.open_device("cuda", None) == second_card
    assert torch_support.open_device("cuda:0", None).index == 0
    with pytest.raises(InputError, match="sees 2 GPUs"):
        torch_support.open_device("cuda:2", None)


def test_the_share_holds_the_weights_a_step_and_the_cache(second_card):
    assert pages(second_card) == 30 * GB // PAGE
    assert pages(second_card, gpu_memory_utilization=0.5) == (30 * GB - STEP) // PAGE
    assert pages(second_card, gpu_memory_utilization=0.5, max_num_batched_tokens=8192) < (28 * GB) // PAGE
    assert pages(second_card, gpu_memory_utilization=0.5, kv_cache_memory_bytes=GB) == GB // PAGE


@pytest.mark.parametrize(
    ("share", "message"),
    [(0.9, "72.0 GB of cuda:1, but only 70.0 GB were free. Lower it"), (0.14, "leaves no cache. Raise it")],
)
def test_a_share_that_cannot_be_had_is_refused(second_card, share, message):
    with pytest.raises(InputError, match=message):
        pages(second_card, gpu_memory_utilization=share)


@pytest.mark.parametrize(("is_on_gpu", "given", "tokens"), [(False, None, 512), (True, None, 2048), (True, 512, 512)])
def test_a_gpu_has_larger_steps_by_default(tiny, monkeypatch, is_on_gpu, given, tokens):
    monkeypatch.setattr(TorchRunner, "is_on_gpu", property(lambda _: is_on_gpu, lambda *_: None), raising=False)
    with LLM(tiny("gpt2").name, backend="torch", device="cpu", max_num_batched_tokens=given) as llm:
        assert llm._engine.core.scheduler.budget.tokens == tokens
