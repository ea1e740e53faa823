"""Tiny random Whispers, sounds for them and for the real ones, and transformers' transcript of each."""

import io
import shutil
import subprocess
from functools import cache, cached_property
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import transformers as hf
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.models import Model, byte_pair_vocabulary

RATE = 16000
WHISPER = "openai/whisper-tiny"
LANGUAGES = ("en", "zh", "de")
_STEERING = (*LANGUAGES, "translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps")
# Its window is one second.
_CONFIG = {
    "d_model": 36,
    "num_mel_bins": 13,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 3,
    "encoder_ffn_dim": 50,
    "decoder_ffn_dim": 45,
    "max_source_positions": 50,
    "max_target_positions": 40,
}


def save_tiny_whisper(folder, multilingual=True, seed=2, **changes):
    tokenizer = hf.WhisperTokenizer(**byte_pair_vocabulary("Ġ", sorted(ByteLevel.alphabet())))
    tokenizer.add_special_tokens(
        {"extra_special_tokens": [f"<|{name}|>" for name in ("startoftranscript", *_STEERING)]}
    )
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(51)])
    tokenizer.set_prefix_tokens()
    ids = {name: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in ("startoftranscript", *_STEERING)}
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
    ends["decoder_start_token_id"] = ids["startoftranscript"]
    config = hf.WhisperConfig(vocab_size=len(tokenizer), begin_suppress_tokens=None, **ends, **_CONFIG | changes)
    torch.manual_seed(seed)
    model = hf.WhisperForConditionalGeneration(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            tensor.normal_(1.0 if name.endswith("weight") and tensor.dim() == 1 else 0.0, 0.25)
            # Or else it would write one token over and over, whatever the sound.
            tensor *= 0.2 if name.endswith("bias") else 0.4 if name.endswith("fc2.weight") else 1
            tensor *= 2 if "encoder_attn.q_proj" in name else 1
        model.model.decoder.embed_positions.weight *= 12
        model.proj_out.weight[tokenizer.eos_token_id] *= 1.3  # So that some texts end.
    listed = {"is_multilingual": False, "forced_decoder_ids": [[1, ids["notimestamps"]]]}
    if multilingual:
        listed = {"is_multilingual": True, "forced_decoder_ids": [[1, None], [2, ids["transcribe"]]]}
        listed["lang_to_id"] = {f"<|{code}|>": ids[code] for code in LANGUAGES}
        listed["task_to_id"] = {task: ids[task] for task in ("transcribe", "translate")}
    model.generation_config = hf.GenerationConfig(
        **ends,
        **listed,
        max_length=config.max_target_positions,
        suppress_tokens=[1, 2, *(token for name, token in ids.items() if name != "notimestamps")],
        begin_suppress_tokens=[220, tokenizer.eos_token_id],
        no_timestamps_token_id=ids["notimestamps"],
        prev_sot_token_id=ids["startofprev"],
        max_initial_timestamp_index=5,
        alignment_heads=[[0, 1], [config.decoder_layers - 1, 0], [config.decoder_layers - 1, 2]],
    )
    model.save_pretrained(folder)
    hf.WhisperProcessor(hf.WhisperFeatureExtractor(config.num_mel_bins, chunk_length=1), tokenizer).save_pretrained(
        folder
    )
    return Path(folder)


class SpeechModel(Model):
    @cached_property
    def theirs(self):
        return hf.WhisperForConditionalGeneration.from_pretrained(self.name, dtype=torch.float32)

    @cached_property
    def processor(self):
        return hf.AutoProcessor.from_pretrained(self.name)

    def features(self, samples):
        """As transformers' pipeline makes them."""
        extractor = self.processor.feature_extractor
        whole = {"truncation": False, "padding": "longest"} if len(samples) > extractor.n_samples else {}
        return extractor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)

    def segments(self, samples, **settings):
        """transformers', from our settings."""
        if settings.get("return_timestamps") == "word":
            settings |= {"return_timestamps": True, "return_token_timestamps": True}
        if "prompt" in settings:
            settings["prompt_ids"] = torch.tensor(self.processor.get_prompt_ids(settings.pop("prompt")))
        return self.theirs.generate(**self.features(samples), **settings, return_segments=True)["segments"][0]

    def check_transcript(self, samples, llm=None, **settings):
        """Runs both, and returns our result."""
        [result] = (llm or self.llm).transcribe((samples, RATE), **settings)
        expected = self.segments(samples, **settings)
        assert [each.token_ids for each in result.segments] == [each["tokens"].tolist() for each in expected]
        for ours, theirs in zip(result.segments, expected, strict=True):
            # Without timestamps, a model may still write a pair, and transformers then reads a word's id as a time.
            start = max(round(float(theirs["start"]), 2), ours.seek / 100)
            assert (ours.start, ours.end) == (start, round(float(theirs["end"]), 2))
        texts = [self.tokenizer.decode(each["tokens"], skip_special_tokens=True) for each in expected]
        assert [each.text for each in result.segments] == texts
        return result


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    """whisper(**config) is a random model whose window is one second, made once. whisper(name) is a real one."""

    @cache
    def get(name=None, **config):
        return SpeechModel(name or save_tiny_whisper(tmp_path_factory.mktemp("whisper"), **config))

    return get


def tones(seconds, seed=0, rate=RATE):
    """Ten notes a second, over a little noise. A random model writes another text for each seed."""
    rng, count = np.random.default_rng(seed), round(seconds * rate)
    notes = np.arange(count) * 10 // rate
    pitches, loudness = (rng.uniform(*bounds, 10 * int(seconds) + 10)[notes] for bounds in ((100, 3000), (0.01, 0.6)))
    return (loudness * np.sin(2 * np.pi * pitches.cumsum() / rate) + rng.normal(0, 0.003, count)).astype(np.float32)


@cache
def spoken(text, voice="en-us"):
    """By eSpeak NG."""
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    wav = subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "--stdout", text], capture_output=True, check=True)
    resampler = av.AudioResampler("flt", "mono", RATE)
    with av.open(io.BytesIO(wav.stdout)) as container:
        frames = [each for frame in (*container.decode(audio=0), None) for each in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def encoded(samples, container="wav", codec="pcm_s16le", rate=RATE, **options):
    """A file's bytes. `samples` is one channel, or has a row for each of two."""
    samples, file = np.atleast_2d(samples), io.BytesIO()
    layout = ["mono", "stereo"][len(samples) - 1]
    with av.open(file, "w", container, options) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples, np.float32), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
