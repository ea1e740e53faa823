"""Cuts a window's tokens into segments at its timestamps, and times its tokens."""

from itertools import groupby, pairwise

import numpy as np

from samewise._native import align_tokens
from samewise.audio.spectrogram import FRAME_SECONDS
from samewise.decoding.window import Window
from samewise.frontend.speech.words import TimedToken, to_words
from samewise.models.whisper import FRAMES_PER_POSITION
from samewise.outputs import TranscriptionSegment

_POSITION_SECONDS = FRAMES_PER_POSITION * FRAME_SECONDS


class WindowText:
    """A timestamp counts the encoder's positions from the window's start. Two in a row part two segments."""

    def __init__(self, window: Window, first_timestamp: int, frames: int, *, reads_timestamps: bool) -> None:
        """`frames` is the window's length, which at a recording's end is less than usual."""
        assert window.attempt
        self._window, self._attempt, self._first_timestamp = window, window.attempt, first_timestamp
        tokens = window.attempt.sequence.token_ids
        self._tokens = tokens = tokens[:-1] if tokens[-1] in window.request.params.eos_tokens else tokens
        self._spans: list[tuple[slice, int, int]] = []
        """Each segment's tokens, and the positions at which it starts and ends."""
        self.frames_done = frames
        """How far on the next window starts."""
        if window.is_silent:
            return
        positions = [token - first_timestamp if reads_timestamps else -1 for token in tokens]
        marks = [position >= 0 for position in positions]
        cuts = [index for index in range(1, len(tokens)) if marks[index - 1] and marks[index]]
        if not cuts:
            last = next((position for position in reversed(positions) if position >= 0), 0)
            self._spans = [(slice(0, len(tokens)), 0, last or _whole_positions(frames))]
            return
        ends_in_silence = marks[-2:] == [False, True]
        bounds = [0, *cuts, len(tokens)] if ends_in_silence else [0, *cuts]
        self._spans = [(slice(a, b), max(positions[a], 0), positions[b - 1]) for a, b in pairwise(bounds)]
        if not ends_in_silence:
            # What follows the last pair may stop in the middle of a word, so the next window takes it again.
            last_tokens, start, end = self._spans.pop()
            self._spans.append((slice(last_tokens.start, last_tokens.stop + 1), start, end))
            self.frames_done = end * FRAMES_PER_POSITION or frames

    def segments(self, language: str | None, sounding_frames: int, filter_width: int) -> list[TranscriptionSegment]:
        window, attempt, request = self._window, self._attempt, self._window.request
        times = self._token_times(sounding_frames, filter_width) if request.alignment_heads and self._spans else None
        segments = []
        for part, start, end in self._spans:
            tokens = self._tokens[part]
            segment = TranscriptionSegment(
                start=self._seconds(start),
                end=self._seconds(end),
                text=self._text_of(tokens),
                token_ids=tokens,
                seek=window.seek,
                temperature=attempt.temperature,
                compression_ratio=attempt.compression_ratio,
                avg_logprob=attempt.avg_logprob,
                no_speech_prob=window.no_speech_prob,
                logprobs=attempt.sequence.logprobs and attempt.sequence.logprobs[part],
            )
            if times is not None:
                # A token's time is when the next one begins.
                segment.token_timestamps = times[part]
                timed = map(TimedToken, tokens, [self._seconds(0), *times][part], times[part])
                spoken = [each for each in timed if self._is_spoken(each.token)]
                segment.words = to_words(spoken, request.tokenizer, language)
            segments.append(segment)
        return segments

    def _text_of(self, tokens: list[int]) -> str:
        request, runs = self._window.request, groupby(tokens, lambda token: token < self._first_timestamp)
        skips = request.params.skip_special_tokens
        return "".join(request.tokenizer.decode(list(run), skips) for is_text, run in runs if is_text)

    def _is_spoken(self, token: int) -> bool:
        return token < self._first_timestamp and token not in self._window.request.tokenizer.special_ids

    def _seconds(self, position: int) -> float:
        return round(self._window.seek * FRAME_SECONDS + position * _POSITION_SECONDS, 2)

    def _token_times(self, sounding_frames: int, filter_width: int) -> list[float]:
        """From the attention with which each token was read. The last was never read, and takes the time before it."""
        rows, heads = self._attempt.sequence.attention[1:], len(self._window.request.alignment_heads)
        if not rows:
            return [self._seconds(0)]
        sounding = max(sounding_frames // FRAMES_PER_POSITION, 1)
        starts = align_tokens(np.stack([row.reshape(heads, -1)[:, :sounding] for row in rows]), filter_width)
        return [*map(self._seconds, starts), self._seconds(starts[-1])]


def _whole_positions(frames: int) -> int:
    """transformers divides seconds in float32, which now and then gives one less."""
    return int(np.float32(frames) * np.float32(FRAME_SECONDS) / np.float32(_POSITION_SECONDS))
