"""Whole models on the Triton kernels. test_torch.py runs this file with TRITON_INTERPRET=1."""

import pytest

from samewise import LLM, LoRARequest
from samewise.backends.torch import runner, triton_kernels
from tests.support.adapters import save_adapter
from tests.support.any_batch import assert_same_bits_in_any_batch, assert_same_transcripts_in_any_batch
from tests.support.effort import cases, repetitions, thorough
from tests.support.models import FAMILIES

# Those with a mechanism of their own. The interpreter takes a quarter of a minute for each.
DISTINCT = (*FAMILIES, "mistral", "phi3", "m2m_100", "gemma4_text", "qwen3_5_text", "qwen3_moe", "t5gemma", "longt5")
EFFORT = {"count": repetitions(2, 4), "tokens": repetitions(2, 4), "schedules": repetitions(1, 2), "device": "cpu"}


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    monkeypatch.setattr(runner, "kernels_for", lambda device: triton_kernels)


@pytest.mark.parametrize("family", cases(["t5"], ["t5", "bart", "mistral", "qwen3_moe"]))
def test_a_model_gives_the_reference(tiny, family):
    llm = LLM(tiny(family).name, backend="torch", device="cpu")
    tiny(family).check(list(range(5, 24)), llm, num_beams=2, max_new_tokens=2)


@pytest.mark.parametrize(
    ("family", "dtype"),
    cases(
        [("mistral", "float32"), ("qwen3_moe", "float32")],
        [*((family, "float32") for family in DISTINCT), ("t5", "float16"), ("llama", "bfloat16")],
    ),
)
def test_the_bits_do_not_depend_on_the_batch(tiny, family, dtype):
    assert_same_bits_in_any_batch(tiny(family), dtype=dtype, **EFFORT)


@thorough
def test_nor_on_the_neighbours_adapters(tiny, tmp_path):
    save_adapter(tiny("llama"), tmp_path, target_modules=["v_proj", "up_proj", "embed_tokens"])
    assert_same_bits_in_any_batch(tiny("llama"), loras=(LoRARequest("a", 1, str(tmp_path)), None), **EFFORT)


@thorough
def test_nor_do_a_transcripts(whisper):
    assert_same_transcripts_in_any_batch(whisper(), tokens=3, device="cpu")
