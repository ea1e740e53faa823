"""`attach` on a Whisper gives transformers' tensors, without running any of its layers."""

import copy
from contextlib import contextmanager
from unittest.mock import patch

import peft
import pytest
import torch
import transformers as hf
from transformers.models.whisper.modeling_whisper import WhisperModel

from samewise.integrations.transformers import attach
from tests.support.effort import cases, thorough
from tests.support.speech import RATE, tones

SHORT, LONG, ONE = (0.9, 0.5, 0.7), (2.1, 1.3, 1.7), (1.6,)
SEGMENTS = {"return_segments": True, "return_timestamps": True}
CALLS = [
    (SHORT, {}),
    (SHORT, {"language": ["de", "en", "zh"], "task": "translate", "num_beams": 2, "max_new_tokens": 6}),
    (SHORT, {"return_token_timestamps": True, "exponential_decay_length_penalty": (2, 1.5)}),
    (LONG, {**SEGMENTS, "condition_on_prev_tokens": True, "max_new_tokens": 8}),
    (ONE, {**SEGMENTS, "num_beams": 3, "return_token_timestamps": True, "prompt_ids": "ab", "max_length": 6}),
    (LONG, {"temperature": 0.0, "logprob_threshold": -1.5, "no_speech_threshold": 2e-4, "max_new_tokens": 6}),
    (SHORT, {"return_dict_in_generate": True, "min_new_tokens": 3, "max_length": 8}),
    (SHORT, {**SEGMENTS, "return_token_timestamps": True}),
    (LONG, {**SEGMENTS, "return_token_timestamps": True}),
    (LONG, {"condition_on_prev_tokens": True, "num_beams": 2, "repetition_penalty": 1.4, "prompt_ids": "ab"}),
    (LONG, {"temperature": 0.0, "logprob_threshold": -1.5, "no_speech_threshold": 2e-4, "num_beams": 2}),
    (SHORT, {"force_unique_generate_call": True, "no_repeat_ngram_size": 2, "suppress_tokens": [5]}),
    (SHORT, {"return_token_timestamps": True, "max_new_tokens": 2}),
    (SHORT, {"return_token_timestamps": True, "max_new_tokens": 1}),
    (SHORT, {"num_beams": 2, "num_return_sequences": 2}),
]


def batch_of(model, lengths):
    whole = {"truncation": False, "padding": "longest"} if max(lengths) > 1 else {}
    sounds = [tones(seconds, seed) for seed, seconds in enumerate(lengths)]
    extractor = model.processor.feature_extractor
    return extractor(sounds, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)


def plain(value):
    """Of a window's own result, ours has the tokens and their times."""
    if isinstance(value, dict):
        lacking = ("cache", "scores", "sequences_scores", "beam_indices")
        return {name: plain(item) for name, item in value.items() if name not in lacking and "attentions" not in name}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value


@contextmanager
def without_layers(model):
    """Attached, and past the check that follows a packing."""
    with attach(model):
        model.generate(torch.zeros(1, 13, 100), max_new_tokens=1)
        refuse = AssertionError("transformers ran the model")
        with patch.object(torch.nn.functional, "linear", side_effect=refuse):
            yield


@pytest.fixture
def model(whisper):
    return copy.deepcopy(whisper().theirs)


@pytest.mark.parametrize(("lengths", "arguments"), cases(CALLS[:7], CALLS), ids=str)
def test_the_tensors_are_transformers(whisper, model, lengths, arguments):
    arguments = {**batch_of(whisper(), lengths), **arguments}
    if "prompt_ids" in arguments:
        arguments["prompt_ids"] = torch.tensor(whisper().processor.get_prompt_ids(arguments["prompt_ids"]))
    expected = model.generate(**arguments)
    with without_layers(model):
        result = model.generate(**arguments)
    assert type(result) is type(expected)
    assert plain(result) == plain(expected)


def test_a_fallback_follows_the_seed_of_torch(whisper, model):
    batch = {**batch_of(whisper(), SHORT), "max_new_tokens": 6}

    def drawn(seed):
        torch.manual_seed(seed)
        return model.generate(**batch, temperature=(0.0, 2.0), logprob_threshold=0.0).tolist()

    with without_layers(model):
        assert drawn(1) == drawn(1) != drawn(2)


def test_it_follows_an_adapter_and_its_training(whisper, model):
    batch = {**batch_of(whisper(), SHORT), "max_new_tokens": 5}
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"])).eval()
    with attach(model):
        before = model.generate(**batch)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_()
        with patch.object(WhisperModel, "__call__", autospec=True, side_effect=torch.nn.Module.__call__) as passes:
            after = model.generate(**batch)
    assert passes.call_count == 1  # The check after the packing.
    assert after.tolist() == model.generate(**batch).tolist() != before.tolist()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"prefix_allowed_tokens_fn": lambda *_: [70, 71]}, "the call has prefix_allowed_tokens_fn"),
        ({"return_dict_in_generate": True, "num_beams": 2}, "would give this call beam_indices"),
        ({"return_token_timestamps": True, "num_beams": 2}, "attention from its other rows"),
        ({"max_time": 1e3}, "no MaxTimeCriteria"),
    ],
)
def test_other_calls_go_to_transformers(whisper, model, caplog, arguments, reason):
    arguments = {**batch_of(whisper(), SHORT), "max_new_tokens": 3, **arguments}
    expected = model.generate(**arguments)
    with attach(model):
        assert plain(model.generate(**arguments)) == plain(expected)
    assert reason in caplog.text


def test_a_models_own_detection_is_kept(model, caplog):
    german = model.generation_config.lang_to_id["<|de|>"]
    model.detect_language = lambda **_: torch.tensor([german])
    with attach(model):
        result = model.generate(torch.zeros(1, 13, 100), max_new_tokens=1, force_unique_generate_call=True)
    assert result[0, 1] == german
    assert "a detect_language of its own" in caplog.text


def test_heads_that_the_model_lacks_fail_as_in_transformers(model):
    model.generation_config.alignment_heads = [[9, 9]]
    with attach(model), pytest.raises(IndexError):
        model.generate(torch.zeros(1, 13, 100), max_new_tokens=3, return_token_timestamps=True)


@thorough
def test_a_trainer_predicts_the_same(whisper, model, tmp_path, caplog):
    rows = [{"input_features": each, "labels": [70, 71]} for each in batch_of(whisper(), SHORT).input_features]
    options = {"predict_with_generate": True, "generation_max_length": 9, "report_to": [], "use_cpu": True}
    trainer = hf.Seq2SeqTrainer(model, hf.Seq2SeqTrainingArguments(tmp_path, **options))
    expected = trainer.predict(rows).predictions
    with attach(model):
        assert trainer.predict(rows).predictions.tolist() == expected.tolist()
    assert "leaves generate" not in caplog.text
