"""transformers' features, tokens, segments and times, on tiny random Whispers."""

import random

import numpy as np
import pytest
import torch
import transformers as hf
from transformers.models.whisper import generation_whisper, tokenization_whisper

from samewise import LLM, LoRARequest, _native
from samewise.audio.recording import scan_at_once
from samewise.audio.sounds import Sound
from samewise.audio.spectrogram import Spectrogram
from samewise.frontend.speech.segments import _whole_positions
from samewise.frontend.speech.words import TimedToken, to_words
from samewise.tokenization.spoken_languages import CODES, NAMES
from tests.support.adapters import save_adapter
from tests.support.effort import repetitions
from tests.support.models import edit_json
from tests.support.speech import RATE, SpeechModel, tones


def features_of(samples, bins, cuts=()):
    recording = scan_at_once(Sound("It", lambda: iter(np.split(samples, cuts))), Spectrogram(bins, 100))
    return recording, np.concatenate(list(recording.read_features()))


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("length", [1, 399, 15_999, 16_000, 16_159, 16_160, 40_039, 40_041])
def test_the_features_are_transformers_however_the_sound_arrives(bins, length):
    samples, rng = tones(3)[:length], random.Random(length)
    whole = {"truncation": False, "padding": "longest"} if length > RATE else {}
    expected = hf.WhisperFeatureExtractor(bins, chunk_length=1)(
        samples, sampling_rate=RATE, return_attention_mask=True, **whole
    )
    recording, features = features_of(samples, bins)
    np.testing.assert_allclose(features.T, expected.input_features[0], atol=1e-4)
    assert (recording.num_frames, recording.num_sounding_frames) == (len(features), expected.attention_mask.sum())
    cuts = sorted([rng.randrange(300), *rng.choices(range(length), k=9)])
    assert features_of(samples, bins, cuts)[1].tobytes() == features.tobytes()


def random_settings(rng, is_long, is_multilingual=True):
    settings = {"return_timestamps": is_long or rng.random() < 0.5}
    makers = {
        "num_beams": lambda: rng.choice([2, 5]),
        "prompt": lambda: rng.choice(["the red fish", "é"]),
        "condition_on_prev_tokens": lambda: True,
        "max_initial_timestamp_index": lambda: rng.choice([0, 30]),
        "repetition_penalty": lambda: 1.4,
        "no_repeat_ngram_size": lambda: 2,
        "min_new_tokens": lambda: 4,
        "length_penalty": lambda: 0.5,
    }
    if is_multilingual:
        makers |= {"language": lambda: rng.choice(["de", "English", "<|zh|>"])}
        makers |= {"task": lambda: rng.choice(["transcribe", "translate"])}
    settings |= {name: make() for name, make in makers.items() if rng.random() < 0.35}
    settings |= rng.choice([{}, {}, {"max_new_tokens": 9}, {"max_length": 28}])
    if "condition_on_prev_tokens" in settings and rng.random() < 0.4:
        settings["prompt_condition_type"] = "all-segments"
    return settings


@pytest.mark.parametrize(
    ("config", "options", "count"),
    [
        ({}, {}, 24),
        ({"multilingual": False}, {}, 4),
        ({"num_mel_bins": 128, "encoder_layers": 3, "decoder_layers": 1}, {}, 3),
        ({"tie_word_embeddings": False, "scale_embedding": True, "activation_function": "relu"}, {}, 3),
        ({}, {"backend": "torch"}, 4),
    ],
    ids=["usual", "English", "turbo", "switches", "torch"],
)
def test_any_request_gets_transformers_segments(whisper, config, options, count):
    model, rng = whisper(**config), random.Random(repr((config, options)))
    with LLM(model.name, **options) as llm:
        for seed in range(repetitions(count, 5 * count)):
            seconds = rng.choice([0.3, 1.0, 1.7, 2.6])
            settings = random_settings(rng, seconds > 1, config.get("multilingual", True))
            model.check_transcript(tones(seconds, seed), llm, **settings)


def test_the_language_is_the_one_that_transformers_detects(whisper):
    model, sounds = whisper(), [tones(0.8, seed) for seed in range(12)]
    results = model.llm.transcribe([(samples, RATE) for samples in sounds], max_tokens=1)
    tokens = [model.theirs.detect_language(model.features(samples).input_features).item() for samples in sounds]
    assert [f"<|{result.language}|>" for result in results] == model.tokenizer.convert_ids_to_tokens(tokens)
    assert len(set(tokens)) == 3
    assert whisper(multilingual=False).llm.transcribe((sounds[0], RATE), language="en")[0].language == "en"


def test_the_names_of_languages_are_transformers():
    assert (NAMES, CODES) == (tokenization_whisper.LANGUAGES, tokenization_whisper.TO_LANGUAGE_CODE)


def test_a_window_without_a_closing_timestamp_ends_where_transformers_has_it():
    frames = torch.arange(1, 3001)
    assert list(map(_whole_positions, frames.tolist())) == (frames * 0.01 / 0.02).int().tolist()


_UNLISTED = dict.fromkeys(("lang_to_id", "task_to_id", "no_timestamps_token_id", "is_multilingual"))


@pytest.mark.parametrize(
    ("generation", "config"),
    [
        ({"forced_decoder_ids": None}, {}),
        ({"forced_decoder_ids": None, "language": "german", "task": "translate"}, {}),
        ({"forced_decoder_ids": None}, {"forced_decoder_ids": [[1, 285], [2, 286], [3, 291]]}),
        ({"forced_decoder_ids": None, **_UNLISTED}, {}),
        ({"return_timestamps": True, "num_beams": 2, "do_sample": True, "condition_on_prev_tokens": True}, {}),
    ],
    ids=["no task", "its own language", "forced in config.json", "outdated", "its own settings"],
)
def test_a_fine_tunes_files_steer_it_as_they_do_transformers(whisper, tmp_path, generation, config):
    model = whisper().copy(tmp_path, **generation)
    edit_json(model.name / "config.json", **config)
    (model.name / "processor_config.json").rename(tmp_path / "kept")
    _ = model.llm
    (tmp_path / "kept").rename(model.name / "processor_config.json")
    for seed in range(2):
        model.check_transcript(tones(0.9, seed))


def test_an_outdated_file_gets_its_tokens_from_the_tokenizer(whisper, tmp_path):
    outdated = whisper().copy(tmp_path, forced_decoder_ids=None, prev_sot_token_id=None, **_UNLISTED)
    for settings in ({"language": "de", "prompt": "one"}, {"task": "transcribe", "return_timestamps": True}):
        sound = tones(0.9), RATE
        assert (
            outdated.llm.transcribe(sound, **settings)[0].segments
            == whisper().llm.transcribe(sound, **settings)[0].segments
        )


@pytest.mark.parametrize("saved", [{}, {"language": "German", "task": "translate", "predict_timestamps": True}])
def test_the_tokenizer_frames_a_text_as_transformers_does(whisper, tmp_path, saved):
    model = whisper().copy(tmp_path)
    edit_json(model.name / "tokenizer_config.json", **saved)
    assert model.llm.get_tokenizer().encode("the red é") == model.tokenizer.encode("the red é")


@pytest.mark.parametrize("beams", [1, 3])
def test_a_window_is_measured_as_transformers_measures_it(whisper, beams):
    model, samples = whisper(), tones(0.9, 3)
    settings = {"return_timestamps": True, "num_beams": beams, "language": "de", "prompt": "one two"}
    ours = model.llm.transcribe((samples, RATE), logprobs=0, **settings)[0].segments[0]
    result = model.segments(samples, logprob_threshold=-99.0, temperature=0.0, **settings)[0]["result"]
    start = result["sequences"].tolist().index(model.theirs.generation_config.decoder_start_token_id)
    tokens = result["sequences"][start + 3 :]
    mean = model.theirs._retrieve_avg_logprobs(result["scores"], tokens, 0.0)
    assert ours.avg_logprob == pytest.approx(mean.item(), abs=1e-4)
    assert ours.compression_ratio == model.theirs._retrieve_compression_ratio(tokens, model.theirs.config.vocab_size)
    logits = model.theirs(model.features(samples).input_features, decoder_input_ids=result["sequences"][None]).logits
    silence = logits[0, start].softmax(0)[model.tokenizer.convert_tokens_to_ids("<|nospeech|>")]
    assert ours.no_speech_prob == pytest.approx(silence.item(), rel=1e-3)
    # The temperature is taken out again, so a draw that is as good as greedy has the greedy one's measure.
    if beams == 1:
        cold = model.llm.transcribe((samples, RATE), logprobs=0, temperature=1e-5, **settings)[0].segments[0]
        assert (cold.temperature, cold.avg_logprob) == (1e-5, pytest.approx(ours.avg_logprob, abs=1e-4))


def test_the_fallback_and_the_test_for_silence_decide_as_in_transformers(whisper):
    """With top_k=1 a draw is certain, so both must make the very same retries."""
    model, temperatures, skipped = whisper(), set(), 0
    for seed in range(repetitions(5, 30)):
        sound = tones(2.6, seed)
        plain = model.llm.transcribe((sound, RATE), logprobs=0, return_timestamps=True)[0].segments
        settings = {
            "temperature": (0.0, 0.3, 0.7),
            "top_k": 1,
            "return_timestamps": True,
            "condition_on_prev_tokens": seed % 2 == 0,
            "logprob_threshold": float(np.median([each.avg_logprob for each in plain])) + 0.01,
            "compression_ratio_threshold": [0.5, 1.35][seed % 3 > 0],
            "no_speech_threshold": float(np.median([each.no_speech_prob for each in plain])) * 0.9,
        }
        result = model.check_transcript(sound, **settings)
        temperatures |= {each.temperature for each in result.segments}
        skipped += (
            result.segments != model.llm.transcribe((sound, RATE), **settings | {"no_speech_threshold": 1})[0].segments
        )
    assert temperatures == {0.0, 0.3, 0.7}
    assert skipped > 1


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_tokens_are_timed_as_in_transformers(whisper, backend):
    model, compared = whisper(), 0
    with LLM(model.name, backend=backend) as llm:
        for seed, (seconds, settings) in enumerate(
            [(2.5, {"return_timestamps": "word"}), (0.8, {"return_token_timestamps": True, "num_beams": 3})]
            + [(2.2, {"return_timestamps": "word", "num_beams": 2, "prompt": "one"})] * (backend == "cpu")
        ):
            samples, settings = tones(seconds, seed), settings | {"min_new_tokens": 6}
            [result] = llm.transcribe((samples, RATE), **settings)
            for ours, theirs in zip(result.segments, model.segments(samples, **settings), strict=True):
                if ours.seek < 100 * seconds - 2:  # Past the end of the sound, there is nothing to align with.
                    assert ours.token_timestamps == pytest.approx(theirs["token_timestamps"].tolist(), abs=1e-4)
                    compared += len(ours.token_ids)
    assert compared > 30


def test_the_alignment_is_transformers_at_any_size():
    rng = np.random.default_rng(0)
    for _ in range(40):
        tokens, heads, positions, width = (
            rng.integers(3, 9),
            rng.integers(1, 4),
            rng.integers(1, 30),
            rng.choice([1, 7]),
        )
        attention = torch.tensor(rng.random((tokens, heads, positions), np.float32))
        scores = (attention - attention.mean(0)) / attention.std(0, unbiased=False)
        costs = -generation_whisper._median_filter(scores, int(width)).mean(1).double().numpy()
        rows, columns = generation_whisper._dynamic_time_warping(costs)
        expected = [columns[list(rows).index(token)] for token in range(tokens)]
        assert _native.align_tokens(attention.numpy(), width) == expected


@pytest.mark.parametrize("language", ["en", "zh"])
def test_words_part_where_transformers_parts_them(whisper, language):
    model, rng = whisper(), random.Random(language)
    parts = [" the", " red", "fish", ",", ".", " (", ")", ' "', '"', "-", "'s", " 你好", "。", "é", " ¿", "?", "%"]
    for _ in range(150):
        tokens = model.tokenizer.encode("".join(rng.choices(parts, k=rng.randint(1, 8))), add_special_tokens=False)
        times = [(index, index + 1) for index in range(len(tokens))]
        timed = [TimedToken(token, *each) for token, each in zip(tokens, times, strict=True)]
        expected = tokenization_whisper._collate_word_timestamps(model.tokenizer, tokens, times, NAMES[language], False)
        words = to_words(timed, model.llm.get_tokenizer(), language)
        assert [{"text": word.text, "timestamp": (word.start, word.end)} for word in words] == expected


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["conv1", "conv2", "k_proj", "fc1", "proj_out"]], ids=str)
def test_an_adapter_gives_pefts_transcript_merged_or_for_a_request(whisper, tmp_path, targets):
    base, samples = whisper(), tones(1.8, 1)
    adapted = SpeechModel(tmp_path)
    adapted.theirs = save_adapter(base, tmp_path, target_modules=targets, lora_alpha=6).theirs
    adapted.tokenizer, adapted.processor = base.tokenizer, base.processor
    for layer in (adapted.theirs.model.model.encoder.conv1, adapted.theirs.model.model.encoder.conv2):
        layer.stride = getattr(layer, "base_layer", layer).stride  # `generate` asks, and PEFT's wrapper has none.
    merged = adapted.check_transcript(samples, return_timestamps=True)
    request = LoRARequest("a", 1, str(tmp_path))
    own, plain = base.llm.transcribe([(samples, RATE)] * 2, lora_request=[request, None])
    assert own.segments == merged.segments != plain.segments


def test_updated_weights_give_the_other_models_transcript(whisper):
    other, samples = whisper(seed=3), tones(0.9)
    with LLM(whisper().name) as llm:
        before = llm.transcribe((samples, RATE))[0]
        llm.update_weights(other.theirs.state_dict())
        after = other.check_transcript(samples, llm)
    assert (after.weights_version, after.text != before.text) == (1, True)
