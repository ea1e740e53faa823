"""`transcribe` as a caller meets it: its forms, its notices, its errors, and how it ends."""

import asyncio
import tracemalloc
from contextlib import nullcontext

import numpy as np
import psutil
import pytest

from samewise import LLM, AsyncLLM, GenerationError, InputError, LoadError, Setting
from samewise.audio.recording import TooLongError, scan
from samewise.audio.sounds import to_sound
from samewise.errors import AsleepError
from tests.support.engines import cache_bytes, inspect, is_empty
from tests.support.models import edit_json
from tests.support.speech import RATE, encoded, tones

SHORT, LONG = (tones(0.8), RATE), (tones(3.4, 1), RATE)


def test_many_recordings_come_back_in_order_each_with_its_own_language(whisper):
    llm, sounds = whisper().llm, [(tones(0.5 + seed % 3, seed), RATE) for seed in range(20)]
    languages, prompts = ["de", None, "english", "zh"] * 5, ["", "one"] * 10
    results = llm.transcribe(iter(sounds), language=languages, prompt=prompts, max_tokens=6)
    for sound, language, prompt, result in zip(sounds, languages, prompts, results, strict=True):
        assert [result] == llm.transcribe(sound, language=language, prompt=prompt, max_tokens=6)
    assert (results[2].language, results[2].duration, llm.transcribe([])) == ("en", 2.5, [])


def test_a_stream_and_the_async_calls_give_the_same(whisper):
    [whole] = whisper().llm.transcribe(LONG, return_timestamps="word")

    async def run():
        async with AsyncLLM(whisper().name) as llm:
            pieces = [piece async for piece in llm.transcribe_stream(LONG, return_timestamps="word")]
            return pieces, await llm.transcribe([SHORT, LONG], return_timestamps="word")

    pieces, results = asyncio.run(run())
    assert (pieces, results[1]) == (list(whisper().llm.transcribe_stream(LONG, return_timestamps="word")), whole)
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [word for piece in pieces for word in piece.words] == whole.words != []
    assert [piece.finished for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert sorted(done := [piece.seconds_done for piece in pieces]) == done
    assert done[-1] == whole.duration == 3.4


def test_work_that_is_dropped_stops(whisper):
    async def run():
        async with AsyncLLM(whisper().name) as llm:
            task = asyncio.create_task(llm.transcribe([(tones(30), RATE)] * 3, num_beams=4))
            while not llm.get_stats().running:
                await asyncio.sleep(0.001)
            task.cancel()
            await asyncio.wait([task])
            return task.cancelled(), inspect(llm, is_empty)

    assert asyncio.run(run()) == (True, True)
    stream = whisper().llm.transcribe_stream(LONG)
    next(stream)
    stream.close()
    assert inspect(whisper().llm, is_empty)


def test_the_bar_counts_seconds_of_sound(whisper):
    class Bar(list):
        update = list.append

    bar, labels = Bar(), {}
    whisper().llm.transcribe([SHORT, LONG], use_tqdm=lambda **given: labels.update(given) or nullcontext(bar))
    assert sum(bar) == pytest.approx(labels["total"]) == pytest.approx(4.2)
    assert len(bar) > 4


def test_a_recording_is_never_held_whole(whisper, tmp_path):
    (tmp_path / "long.wav").write_bytes(encoded(np.tile(tones(10), 30)))
    llm = whisper().llm
    tracemalloc.start()
    stream = llm.transcribe_stream(tmp_path / "long.wav", max_tokens=2)
    assert next(stream).duration == 300
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    stream.close()
    assert peak < 300 * RATE * 4 / 8


@pytest.mark.parametrize(
    ("container", "codec"), [("flac", "flac"), ("mp3", "libmp3lame"), ("ogg", "libopus"), ("mp4", "aac")]
)
def test_a_file_that_states_too_great_a_length_is_refused_unread(whisper, container, codec):
    sound, spectrogram = to_sound(encoded(tones(4), container, codec)), whisper().llm._speech.spectrogram
    with pytest.raises(TooLongError, match="limit of 2 seconds"):
        next(scan(sound._replace(read=None), spectrogram, 2))
    assert list(scan(sound, spectrogram, 4.1))


def test_a_file_that_shrinks_after_its_check_fails_alone(whisper, tmp_path):
    (path := tmp_path / "talk.wav").write_bytes(encoded(tones(8)))

    def shrink(**_):
        path.write_bytes(encoded(tones(2)))
        return nullcontext(type("Bar", (), {"update": lambda *_: None})())

    with pytest.raises(
        GenerationError, match=r"1 of 2 recordings failed. Recording 1: .* has become shorter"
    ) as caught:
        whisper().llm.transcribe([path, SHORT], use_tqdm=shrink, max_tokens=2)
    assert caught.value.results == [None, *whisper().llm.transcribe(SHORT, max_tokens=2)]


def test_sleep_and_an_update_between_two_windows_are_named(whisper):
    with LLM(whisper().name) as llm:
        stream = llm.transcribe_stream(LONG)
        next(stream)
        llm.update_weights(whisper(seed=3).theirs.state_dict())
        last = list(stream)[-1]
        assert (last.weights_version, any("weights were updated" in each for each in last.notices)) == (1, True)
        stream = llm.transcribe_stream(LONG)
        next(stream)
        llm.sleep()
        with pytest.raises(GenerationError, match="asleep"):
            list(stream)
        with pytest.raises(AsleepError):
            llm.transcribe(SHORT)


def test_settings_pass_through_the_layers(whisper, tmp_path):
    model = whisper().copy(tmp_path, language="de", num_beams=2)
    override = {"temperature": [0, 0.5], "logprob_threshold": -1, "num_beams": 3}
    with LLM(model.name, override_generation_config=override) as llm:
        [result] = llm.transcribe(SHORT, condition_on_previous_text=True)
        assert llm.explain(condition_on_previous_text=True).settings == result.settings
        assert llm.explain(prompt="hi").settings["prompt"] == Setting("hi", "request")
        with pytest.raises(InputError, match="does not know the language 'xx'"):
            llm.explain(language="xx")
        assert llm.transcribe(SHORT, generation_config="none")[0].settings["language"] == Setting(None, "default")
    sources = {name: result.settings[name].source for name in ("language", "num_beams", "fallback_temperatures")}
    assert sources == {"language": "model", "num_beams": "override", "fallback_temperatures": "override"}
    assert result.settings["condition_on_prev_tokens"] == Setting(True, "request")


def test_draws_repeat_unless_the_seed_differs(whisper):
    texts = [whisper().llm.transcribe(LONG, temperature=1, seed=seed)[0].text for seed in (None, None, 0, 1, -1)]
    assert texts[0] == texts[1] == texts[2]
    assert len(set(texts)) == 3
    with LLM(whisper().name, seed=1) as llm:
        assert llm.transcribe(LONG, temperature=1)[0].text == texts[3]


def test_an_empty_prompt_is_none_under_either_name(whisper):
    with LLM(whisper().name, override_generation_config={"prompt": "one two"}) as llm:
        given = [llm.transcribe(SHORT, **each)[0].text for each in ({}, {"prompt": ""}, {"initial_prompt": ["  "]})]
    assert given[0] != given[1] == given[2] == whisper().llm.transcribe(SHORT)[0].text


def test_a_recording_that_fails_or_is_dropped_leaves_no_file_open(whisper, tmp_path):
    (path := tmp_path / "talk.wav").write_bytes(encoded(tones(12)))
    llm = whisper().llm
    with pytest.raises(GenerationError, match="3 of 3") as _:
        llm.transcribe([path] * 3, allowed_token_ids=[50])
    transcribers = llm._speech.process([path], {})
    next(pieces := llm._pieces(transcribers))
    pieces.close()
    assert str(path) not in [each.path for each in psutil.Process().open_files()]


def test_a_short_recording_can_be_held_to_a_choice(whisper):
    [result] = whisper().llm.transcribe(SHORT, structured_outputs={"choice": [" yes", " no"]})
    assert result.text in (" yes", " no")
    banned = whisper().tokenizer.decode([1, 2])
    [result] = whisper().llm.transcribe(SHORT, structured_outputs={"choice": [banned]})
    assert (result.text, any("suppress_tokens does not apply" in each for each in result.notices)) == (banned, True)


@pytest.mark.parametrize(
    ("sound", "settings", "code", "words"),
    [
        (LONG, {"return_timestamps": False}, "not_applied", "Timestamps are on"),
        (SHORT, {"temperature": 0.5, "num_beams": 3}, "not_applied", "num_beams=3 (request) does not apply"),
        (SHORT, {"temperature": [0, 0.5]}, "no_effect", "no window fails"),
        (SHORT, {"compression_ratio_threshold": 1.35}, "no_effect", "no fallback_temperatures"),
        (SHORT, {"no_speech_threshold": 0.6}, "no_effect", "it needs logprob_threshold"),
        (SHORT, {"prompt_condition_type": "all-segments"}, "no_effect", "condition_on_prev_tokens is off"),
        (SHORT, {"max_initial_timestamp_index": 0}, "no_effect", "timestamps are off"),
        (SHORT, {"top_p": 0.5}, "no_effect", "it needs sampling"),
        (SHORT, {"max_tokens": 2, "min_tokens": 2}, "incomplete", "reached the limit on its tokens"),
        (SHORT, {"task": "translate", "return_timestamps": "word"}, "assumed", "times are rough"),
    ],
)
def test_what_is_not_honoured_is_named(whisper, sound, settings, code, words):
    [result] = whisper().llm.transcribe(sound, **settings)
    assert [notice.code for notice in result.notices if words in notice] == [code]


def test_the_usual_fallback_gets_no_remark(whisper):
    settings = {"temperature": (0, 0.2), "compression_ratio_threshold": 1.35, "logprob_threshold": -1, "best_of": 2}
    [result] = whisper().llm.transcribe(LONG, no_speech_threshold=0.6, top_k=50, seed=1, num_beams=2, **settings)
    assert {notice.code for notice in result.notices} <= {"inherited", "incomplete"}


@pytest.mark.parametrize(
    ("sound", "settings", "words"),
    [
        (SHORT, {"language": "germn"}, "does not know the language 'germn'. Did you mean german?"),
        (SHORT, {"language": "de-AT"}, "Did you mean de?"),
        (SHORT, {"language": ["de", "en"]}, "language has 2 values for 1 recordings"),
        (SHORT, {"langauge": "de"}, "Did you mean language?"),
        (SHORT, {"task": "summarize"}, "one of transcribe, translate"),
        (SHORT, {"return_timestamps": "char"}, "one of false, true, word"),
        (SHORT, {"temperature": [0, -1]}, "numbers from 0"),
        (SHORT, {"temperature": [0, 1], "fallback_temperatures": [1]}, "Give only one"),
        (SHORT, {"n": 2}, "one transcript"),
        (SHORT, {"stop": "a"}, "cannot have stop"),
        (SHORT, {"max_tokens": 0}, "cannot have max_tokens=0"),
        (SHORT, {"max_tokens": 37}, "holds 40 tokens, but its prompt takes 4"),
        (SHORT, {"prompt": "x" * 40}, "Shorten the prompt"),
        (SHORT, {"prompt": "<|de|>"}, "special token '<|de|>'"),
        (SHORT, {"prompt": "a", "prompt_ids": [5]}, "Give only one"),
        (SHORT, {"prompt_ids": [999]}, "has the id 999"),
        (SHORT, {"logits_processor": [print]}, "takes no logits_processor"),
        (LONG, {"structured_outputs": {"regex": "a+"}}, "cannot go with timestamps"),
        ([SHORT, (np.zeros(0), RATE)], {}, "Recording 2 of 2: The recording has no samples"),
        ((np.array([0.0, np.nan]), RATE), {}, "not finite"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(whisper, sound, settings, words):
    llm = whisper().llm
    steps = inspect(llm, lambda core: core.num_steps)
    with pytest.raises(InputError) as caught:
        llm.transcribe(sound, **settings)
    assert words in str(caught.value)
    assert inspect(llm, lambda core: core.num_steps) == steps


def test_a_model_refuses_what_it_is_not_for(whisper, tiny, tmp_path):
    for call, words in [
        (lambda: whisper().llm.generate("Hello"), "Use LLM.transcribe"),
        (lambda: whisper().llm.transcribe_stream([SHORT, SHORT]), "one recording, not 2"),
        (lambda: tiny("t5").llm.transcribe(SHORT), "Use a Whisper"),
        (lambda: tiny("t5").llm.generate("Hello", language="de"), "no setting 'language'"),
        (lambda: LLM(tiny("t5").name, override_generation_config={"language": "de"}), "no setting 'language'"),
        (lambda: whisper(multilingual=False).llm.transcribe(SHORT, language="de"), "only transcribes English"),
        (lambda: whisper(multilingual=False).llm.transcribe(SHORT, task="translate"), "only transcribes English"),
        (lambda: LLM(whisper().name, rollout=True), "no rollout mode"),
        (lambda: LLM(whisper().name, speculative_config={"model": tiny("bart").name}), "same number of mel bins"),
        (lambda: LLM(whisper().name, kv_cache_memory_bytes=cache_bytes(whisper(), 6)).transcribe(SHORT), "Raise kv_"),
    ]:
        with pytest.raises(InputError, match=words):
            call()
    with pytest.raises(LoadError, match="cpu and torch backends alone"):
        LLM(whisper().name, backend="transformers")
    with pytest.raises(InputError, match="has none that fit its layers"):
        whisper().copy(tmp_path, alignment_heads=[[5, 0]]).llm.transcribe(SHORT, return_timestamps="word")


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("generation_config.json", {"lang_to_id": ["en"]}, "The lang_to_id in the generation_config.json"),
        ("generation_config.json", {"no_timestamps_token_id": 999}, "names the token 999"),
        ("processor_config.json", {"feature_extractor": {"hop_length": 320}}, "hop_length=320"),
        ("config.json", {"median_filter_width": 4}, "must be odd"),
    ],
)
def test_a_fault_in_the_models_files_is_named(whisper, tmp_path, file, changes, words):
    edit_json((folder := whisper().copy(tmp_path).name) / file, **changes)
    with pytest.raises(LoadError, match=words):
        LLM(folder)
