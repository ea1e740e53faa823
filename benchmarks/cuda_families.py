"""For check_cuda.py: a tiny model of each family on the device, against transformers and the cpu backend."""

from functools import cache
from pathlib import Path

from samewise import LLM
from tests.support.any_batch import assert_same_bits_in_any_batch, assert_same_transcripts_in_any_batch
from tests.support.models import ALL_FAMILIES, Model, save_tiny
from tests.support.speech import RATE, SpeechModel, save_tiny_whisper, tones

FAMILIES = [*ALL_FAMILIES, "whisper"]
PROMPT, TARGET = list(range(5, 50)), list(range(60, 40, -1))
SAMPLING = {"temperature": 1.5, "top_p": 0.9, "frequency_penalty": 0.5, "n": 2, "seed": 0, "max_tokens": 8}
TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 5e-2}
"""Of a text's logprob, beside the cpu backend's with the same rounded weights."""


@cache
def tiny(folder: Path, family: str) -> Model:
    (folder := folder / family).mkdir(parents=True)
    return SpeechModel(save_tiny_whisper(folder)) if family == "whisper" else Model(save_tiny(folder, family))


def check(folder: Path, device: str, family: str, dtype: str) -> str:
    model, options = tiny(folder, family), {"device": device, "dtype": dtype}
    with (
        LLM(model.name, backend="torch", kv_cache_memory_bytes="64M", **options) as llm,
        LLM(model.name, dtype=dtype, threads=1) as on_cpu,
    ):
        if dtype == "float32":
            _check_tokens(model, llm, on_cpu)
        found, expected = (_logprob(model, each) for each in (llm, on_cpu))
    error = abs(found / expected - 1)
    assert error <= TOLERANCES[dtype], f"a logprob is off by {error:.0e}"
    if device == "cpu":  # PyTorch's own products promise no such thing.
        return f"ok, {error:.0e}"
    if isinstance(model, SpeechModel):
        assert_same_transcripts_in_any_batch(model, tokens=8, **options)
    else:
        assert_same_bits_in_any_batch(model, count=8, tokens=6, schedules=2, **options)
    return f"ok, {error:.0e}, same bits"


def _check_tokens(model: Model, llm: LLM, on_cpu: LLM) -> None:
    for search in ({}, {"num_beams": 3, "no_repeat_ngram_size": 2}):
        if isinstance(model, SpeechModel):
            model.check_transcript(tones(0.8), llm, **search)
        else:
            model.check(PROMPT, llm, max_new_tokens=12, **search)
    if not isinstance(model, SpeechModel):
        found, expected = (
            [each.token_ids for each in side.generate(PROMPT, **SAMPLING)[0].outputs] for side in (llm, on_cpu)
        )
        assert found == expected, "a seed gives another sample than on the cpu backend"


def _logprob(model: Model, llm: LLM) -> float:
    if isinstance(model, SpeechModel):
        given = {"language": "en", "max_tokens": 1, "logprobs": 0}  # Later ones would depend on which token won.
        return llm.transcribe((tones(0.8), RATE), **given)[0].segments[0].avg_logprob
    return llm.score(PROMPT, TARGET)[0].outputs[0].cumulative_logprob
