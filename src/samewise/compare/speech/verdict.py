"""Puts the reference's decisions before the judge, in the order in which they were made."""

from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

from samewise.audio.spectrogram import FRAME_SECONDS, Floats
from samewise.compare.judge import Verdict, judge
from samewise.compare.reference import Output
from samewise.compare.speech.reference import ReferenceTranscript, transcribe_reference
from samewise.compare.speech.transcript import DecodedWindow, TimedText, Transcript, transcribe_watched
from samewise.llm import LLM


class Finding(NamedTuple):
    verdict: Verdict
    """Its `sequence` is the number of the first window that differs."""
    place: str | None = None
    """What differs first, in words."""
    token: int | None = None
    reference_token: int | None = None
    """The two sides' choices there, if the verdict has a margin. None is the end of the window's output."""


def compare_recording(llm: LLM, model: Any, tokenizer: Any, samples: Floats, **settings: Any) -> Finding:
    """Runs both sides. `model` and `tokenizer` are transformers', and `samples` are mono at 16 kHz."""
    reference = transcribe_reference(model, tokenizer, samples, llm._speech.requests(1, settings)[0].params)
    return judge_transcript(reference, transcribe_watched(llm, samples, settings))


def judge_transcript(reference: ReferenceTranscript, ours: Transcript) -> Finding:
    """After a near-tie the two sides have other inputs, so nothing later is judged."""
    for number, (window, expected) in enumerate(zip_longest(ours.windows, reference.windows)):
        if not (window and expected and window.seek == expected.seek):
            return Finding(Verdict("different", number), f"the start of window {number + 1}")
        place = f"the window at {window.seek * FRAME_SECONDS:g} s"
        if window.prompt_ids != expected.prompt_ids:
            language = _judge_language(reference, window) if number == 0 else None
            return language or Finding(Verdict("different", number), f"the prompt of {place}")
        verdict = judge(reference.searches[number], [Output(window.token_ids, None)])
        if (position := verdict.position) is not None:
            token, other = (next(iter(side.token_ids[position:]), None) for side in (window, expected))
            return Finding(replace(verdict, sequence=number), f"token {position + 1} of {place}", token, other)
    for number, (segment, other_segment) in enumerate(zip_longest(ours.segments, reference.segments), 1):
        if not (segment and other_segment):
            return Finding(Verdict("different"), "the number of segments")
        for name in TimedText._fields:
            if getattr(segment, name) != getattr(other_segment, name):
                return Finding(Verdict("different"), f"the field {name} of segment {number}")
    return Finding(Verdict("equal"))


def _judge_language(reference: ReferenceTranscript, first: DecodedWindow) -> Finding | None:
    """None unless the detected language is all that differs in the first prompt."""
    pairs = zip_longest(first.prompt_ids, reference.windows[0].prompt_ids)
    [(token, expected), *others] = [(ours, theirs) for ours, theirs in pairs if ours != theirs]
    if others or not reference.language or reference.language.outputs[0].token_ids != [expected]:
        return None
    return Finding(judge(reference.language, [Output([token], None)]), "the language", token, expected)
