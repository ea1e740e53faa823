"""The engines of a speech workload, and its recordings."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from os import sched_getaffinity
from pathlib import Path
from typing import Any

import numpy as np
from conversions import prepare_ct2

RATE = 16000
DRAFT_MODEL = "openai/whisper-tiny"

Transcribe = Callable[[list[np.ndarray]], list[str]]
Options = dict[str, Any]


def is_speech(work: dict[str, Any]) -> bool:
    return "audio" in work or "spoken" in work


def samples_of(file: Path | bytes) -> np.ndarray:
    from samewise.audio.sounds import to_sound

    return np.concatenate(list(to_sound(file).read()))


def recordings_of(work: dict[str, Any], file: Path) -> list[np.ndarray]:
    """Each entry of `audio` lists files to join, from the folder above the workload's. eSpeak NG reads `spoken`."""
    if "audio" in work:
        root = file.resolve().parents[1]
        return [np.concatenate([samples_of(root / name) for name in names]) for names in work["audio"]]
    if not shutil.which("espeak-ng"):
        sys.exit(f"{file} needs espeak-ng to read its texts aloud. Install it, or choose other workloads.")
    speak = ["espeak-ng", "-v", "en-us", "-s", "140", "--stdout"]
    return [
        samples_of(subprocess.run([*speak, text], capture_output=True, check=True).stdout) for text in work["spoken"]
    ]


def samewise(model: str, options: Options, mode: str = "exact") -> Transcribe:
    from samewise import LLM

    modes = {
        "exact": {},
        "plain": {"enable_vocabulary_screening": False, "enable_speculation": False},
        "draft": {"speculative_config": {"model": DRAFT_MODEL}},
    }
    llm = LLM(model, **modes.get(mode, {"quantization": mode}))

    def transcribe(recordings: list[np.ndarray]) -> list[str]:
        llm.reset_prefix_cache()
        return [each.text for each in llm.transcribe([(each, RATE) for each in recordings], use_tqdm=False, **options)]

    return transcribe


def transformers(model: str, options: Options, dtype: str = "float32") -> Transcribe:
    """One recording at a time, as the reference is defined."""
    from transformers import AutoProcessor, WhisperForConditionalGeneration

    processor = AutoProcessor.from_pretrained(model)
    network = WhisperForConditionalGeneration.from_pretrained(model, dtype=dtype)

    def one(samples: np.ndarray) -> str:
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
        inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
        return processor.decode(network.generate(**inputs, **options)[0], skip_special_tokens=True)

    return lambda recordings: list(map(one, recordings))


def fasterwhisper(model: str, options: Options, dtype: str = "float32", workers: str = "1") -> Transcribe:
    """With transformers' defaults: no fallback, and no conditioning on earlier text."""
    folder = prepare_ct2(model, "--copy_files", "tokenizer.json")
    from faster_whisper import WhisperModel

    count = int(workers)
    engine = WhisperModel(
        str(folder), compute_type=dtype, num_workers=count, cpu_threads=len(sched_getaffinity(0)) // count
    )
    settings = {
        "language": options.get("language"),
        "beam_size": options.get("num_beams", 1),
        "without_timestamps": not options.get("return_timestamps"),
        "temperature": 0,
        "condition_on_previous_text": False,
    }

    def one(samples: np.ndarray) -> str:
        return "".join(segment.text for segment in engine.transcribe(samples, **settings)[0])

    def transcribe(recordings: list[np.ndarray]) -> list[str]:
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(one, recordings))

    return transcribe


ENGINES: dict[str, Callable[..., Transcribe]] = {
    each.__name__: each for each in (samewise, transformers, fasterwhisper)
}
