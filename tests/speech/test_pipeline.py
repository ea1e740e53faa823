"""The pipeline for speech, beside transformers' own."""

import copy
import shutil

import numpy as np
import pytest
import transformers as hf

from samewise import InputError, pipeline
from tests.support.effort import cases
from tests.support.models import edit_json
from tests.support.speech import RATE, encoded, tones

TASK = "automatic-speech-recognition"
QUICK = {"num_beams": 1, "max_new_tokens": 12}
CALLS = [
    (0.8, {"max_new_tokens": 6}),
    (2.2, {"return_timestamps": True, "return_language": True, "generate_kwargs": QUICK}),
    (1.6, {"return_timestamps": "word", "generate_kwargs": {**QUICK, "language": "zh"}}),
    (0.8, {"return_language": True, "generate_kwargs": {**QUICK, "task": "translate", "return_timestamps": True}}),
    (0.8, {"generate_kwargs": {**QUICK, "do_sample": True, "suppress_tokens": []}, "return_language": True}),
    (0.8, {}),
    (3.5, {"return_timestamps": True}),
    (3.5, {"return_timestamps": "word"}),
    (1.0, {"return_timestamps": "word", "return_language": True, "language": "zh"}),
    (3.5, {"generate_kwargs": {"condition_on_prev_tokens": True, "max_length": 12}}),
]


@pytest.fixture(scope="module")
def ours(whisper):
    return pipeline(TASK, whisper().name)


@pytest.fixture(scope="module")
def theirs(whisper):
    return hf.pipeline(TASK, whisper().name, device="cpu")


@pytest.mark.parametrize(("seconds", "keywords"), cases(CALLS[:5], CALLS), ids=str)
def test_the_results_are_transformers(ours, theirs, seconds, keywords):
    for seed in cases([0], range(3)):
        assert ours(tones(seconds, seed), **keywords) == theirs(tones(seconds, seed), **copy.deepcopy(keywords))


def test_each_form_of_input(ours, theirs, tmp_path):
    def inputs():
        stereo = np.stack([tones(0.5, 1), tones(0.5, 2)])
        return [stereo, {"array": tones(0.4), "sampling_rate": RATE, "path": "a.wav", "speaker": 7}]

    expected = theirs(inputs(), **QUICK)
    assert ours(inputs(), **QUICK) == expected
    assert expected[1]["speaker"] == [7]
    lazy = ours(iter([*inputs(), "missing.wav"]), batch_size=1, **QUICK)
    assert [next(lazy), next(lazy)] == expected
    (path := tmp_path / "a.wav").write_bytes(encoded(tones(0.4), codec="pcm_f32le"))
    assert ours([str(path), path.read_bytes()], **QUICK) == [{"text": expected[1]["text"]}] * 2


def test_the_defaults_lie_under_the_models_own(whisper, ours, tmp_path):
    assert ours.llm.explain().settings["num_beams"].value == 5
    edit_json(
        shutil.copytree(whisper().name, tmp_path / "m") / "generation_config.json", num_beams=1, return_timestamps=True
    )
    given = {"model": str(tmp_path / "m"), "generate_kwargs": {"language": "de", "max_new_tokens": 7}}
    result = pipeline(**given)(tones(0.8), generate_kwargs={"task": "translate"})
    assert result == hf.pipeline(TASK, **given)(tones(0.8), generate_kwargs={"task": "translate"})
    assert result["chunks"]


def test_it_takes_loaded_parts(whisper, ours):
    model = whisper()
    parts = {"tokenizer": model.processor.tokenizer, "feature_extractor": model.processor.feature_extractor}
    assert pipeline(TASK, model.theirs, **parts)(tones(0.8), **QUICK) == ours(tones(0.8), **QUICK)


def test_chunking_is_named_as_not_applied(ours, caplog):
    assert ours(tones(1.3), chunk_length_s=1, **QUICK) == ours(tones(1.3), **QUICK)
    assert "chunk_length_s and stride_length_s do not apply" in caplog.text


@pytest.mark.parametrize(
    ("given", "keywords", "words"),
    [
        ({"raw": tones(0.1), "sampling_rate": RATE, "stride": (10, 10)}, {}, "Leave out stride"),
        ({"raw": tones(0.1)}, {}, "needs sampling_rate"),
        (7, {}, "must be a path"),
        (tones(0.1), {"return_timestamps": "char"}, "return_timestamps is 'char'"),
        (tones(0.1), {"generate_kwargs": {"languag": "de"}}, "Did you mean"),
        (tones(0.1), {"feature_extractor": hf.WhisperFeatureExtractor()}, "feature_size=13"),
    ],
)
def test_mistakes_in_a_call(ours, given, keywords, words):
    with pytest.raises(InputError, match=words):
        ours(given, **keywords)


def test_the_task_must_fit_the_model(whisper, tiny):
    with pytest.raises(InputError, match="is no Whisper"):
        pipeline(TASK)
    with pytest.raises(InputError, match=f"Use the task {TASK}"):
        pipeline("summarization", whisper().name)
    with pytest.raises(InputError, match="Use the task text2text-generation"):
        pipeline(TASK, tiny("t5").name)
