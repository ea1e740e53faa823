"""Whisper beside transformers' Whisper, on the same samples.

reference = transcribe_reference(model, tokenizer, samples, llm._speech.requests(1, settings)[0].params)
finding = judge_transcript(reference, transcribe_watched(llm, samples, settings))
"""

from samewise.compare.speech.reference import transcribe_reference
from samewise.compare.speech.transcript import transcribe_watched
from samewise.compare.speech.verdict import compare_recording, judge_transcript

__all__ = ["compare_recording", "judge_transcript", "transcribe_reference", "transcribe_watched"]
