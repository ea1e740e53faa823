"""Whisper on real recordings: whether it equals transformers, its word error rate, and how it grows with the length.

FOLDER has FLAC clips of one reading, and a metadata.csv in the form of the LJ Speech Dataset.
"""

import argparse
import os
import subprocess
import sys
import time
import wave
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import engines
import numpy as np
import speech_engines
from speech_engines import RATE

from samewise import LLM


def cases(clips: list[np.ndarray]) -> Iterator[tuple[str, np.ndarray, dict[str, Any]]]:
    long, noise = np.concatenate(clips)[: 50 * RATE], np.random.default_rng(0).normal(0, 0.05, 10 * RATE).astype("f")
    gap = np.concatenate([clips[0], np.zeros(55 * RATE, "f"), clips[1]])
    skipping = {"logprob_threshold": -0.5, "no_speech_threshold": 0.3, "language": "en"}
    yield "short, greedy, detected, timed words", clips[2], {"return_timestamps": "word"}
    yield "short, 5 beams, given", clips[4], {"language": "en", "num_beams": 5}
    yield "short with noise, 2 beams, detected", clips[5] + noise[: len(clips[5])], {"num_beams": 2}
    yield "long, greedy, detected, on earlier text", long, {"condition_on_prev_tokens": True}
    yield "long, 5 beams, given", long, {"language": "en", "num_beams": 5}
    yield "long with a silence that is skipped", gap, skipping
    yield "silence, given", np.zeros(5 * RATE, "f"), {"language": "en", "max_tokens": 60}
    yield "noise, detected", noise, {"max_tokens": 60}


def equality(model: str, clips: dict[str, np.ndarray], _: Path) -> None:
    from transformers import AutoTokenizer, WhisperForConditionalGeneration

    from samewise.compare.speech import compare_recording

    network = WhisperForConditionalGeneration.from_pretrained(model, dtype="float32")
    with LLM(model) as llm:
        for name, samples, settings in cases(list(clips.values())):
            finding = compare_recording(llm, network, AutoTokenizer.from_pretrained(model), samples, **settings)
            print(f"{model}, {name}: {finding.verdict.kind} {finding.place or ''}", flush=True)


def quality(model: str, clips: dict[str, np.ndarray], folder: Path) -> None:
    import jiwer
    from transformers import AutoTokenizer

    normalize = AutoTokenizer.from_pretrained(model).normalize
    rows = (line.split("|") for line in (folder / "metadata.csv").read_text().splitlines())
    truth = {name: normalize(text) for name, text, *_ in rows}
    exact: dict[str, str] = {}
    for mode in ("exact", "int8"):
        transcribe = speech_engines.samewise(model, {"language": "en"}, mode)
        texts = dict(zip(clips, transcribe(list(clips.values())), strict=True))
        exact = exact or texts
        counts = jiwer.process_words(list(truth.values()), [normalize(texts[name]) for name in truth])
        print(
            f"{model}, {mode}: word error rate {counts.wer:.1%} on {sum(map(len, counts.references))} words; "
            f"{sum(texts[name] == exact[name] for name in clips)} of {len(clips)} texts as in float32",
            flush=True,
        )


def growth(model: str, clips: dict[str, np.ndarray], _: Path) -> None:
    """Each length is a file, and gets a process of its own."""
    reading = (np.concatenate(list(clips.values())) * 32767).astype("<i2")
    with TemporaryDirectory() as folder:
        for minutes in (6, 60, 6):
            with wave.open(file := f"{folder}/{minutes}.wav", "wb") as writer:
                writer.setparams((1, 2, RATE, 0, "NONE", ""))
                writer.writeframes(np.resize(reading, minutes * 60 * RATE).tobytes())
            code = f"import speech; speech.time_file({model!r}, {file!r})"
            subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)


def time_file(model: str, file: str) -> None:
    with LLM(model) as llm:
        start = time.perf_counter()
        [result] = llm.transcribe(file, language="en", use_tqdm=False)
        seconds, peak = time.perf_counter() - start, engines.peak_megabytes(os.getpid())
    print(f"{model}, {result.duration / 60:.0f} minutes: {seconds:.1f} s, and a peak of {peak:.0f} MB", flush=True)


def main() -> None:
    checks = {check.__name__: check for check in (equality, quality, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=[f"openai/whisper-{size}" for size in ("tiny", "base", "small")])
    arguments = parser.parse_args()
    clips = {file.stem: speech_engines.samples_of(file) for file in sorted(arguments.folder.glob("*.flac"))}
    if len(clips) < 6:
        parser.error("the folder needs at least six FLAC files")
    for model in arguments.models:
        checks[arguments.check](model, clips, arguments.folder)


if __name__ == "__main__":
    main()
