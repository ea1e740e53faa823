"""The published Whispers, on a synthetic voice."""

import numpy as np
import pytest

from samewise import LLM
from tests.support.effort import cases, thorough
from tests.support.speech import RATE, WHISPER, spoken

MODELS = cases([WHISPER], [WHISPER, "openai/whisper-tiny.en", "openai/whisper-base", "openai/whisper-small"])
STORY = (
    "Good morning, and thank you for coming. The boat will leave at ten, and we hope to be back before dark. "
    "Please keep your bags with you. There is coffee in the kitchen, and there are some apples on the table. "
    "If you feel cold, you can sit inside. We will stop at two islands on the way, and you may walk around on both. "
    "The first one has a small museum. The second one has nothing but birds. I hope that you enjoy the day."
)
GERMAN = "Guten Morgen. Das Wetter ist heute sehr schön."


@pytest.mark.parametrize("name", MODELS)
def test_a_long_recording_gets_transformers_segments_and_timed_words(whisper, name):
    model, samples = whisper(name), spoken(STORY)
    result = model.check_transcript(
        samples, return_timestamps=True, **{} if name.endswith(".en") else {"language": "en"}
    )
    assert result.segments[-1].seek > 0
    assert "thank you for coming" in result.text.lower()
    words = model.llm.transcribe((samples[: 5 * RATE], RATE), return_timestamps="word", language="en")[0].words
    assert [word.text.strip(" ,.").lower() for word in words[:2]] == ["good", "morning"]
    assert 0.2 < words[1].end < 1.5


@pytest.mark.parametrize("name", [name for name in MODELS if not name.endswith(".en")])
def test_the_language_is_detected_with_beams(whisper, name):
    result = whisper(name).check_transcript(spoken(GERMAN, "de"), num_beams=2)
    assert (result.language, "Morgen" in result.text) == ("de", True)


@thorough
@pytest.mark.parametrize("name", MODELS)
def test_silence_and_noise_get_what_transformers_makes_of_them(whisper, name):
    noise = np.random.default_rng(0).normal(0, 0.05, 8 * RATE).astype(np.float32)
    for samples in (np.zeros(4 * RATE, np.float32), noise):
        whisper(name).check_transcript(samples, max_new_tokens=40)
        settings = {"temperature": 0.0, "logprob_threshold": -0.1, "no_speech_threshold": 0.2, "max_new_tokens": 40}
        assert whisper(name).check_transcript(samples, **settings).text == ""


@thorough
def test_a_smaller_whisper_drafts_and_int8_understands(whisper):
    name, sound = "openai/whisper-base", (spoken(STORY), RATE)
    with LLM(name, speculative_config={"model": WHISPER}) as llm:
        assert llm.transcribe(sound) == whisper(name).llm.transcribe(sound)
    with LLM(name, quantization="int8") as llm:
        assert "thank you for coming" in llm.transcribe(sound)[0].text.lower()
