"""One recording's windows, in sequence: each begins where the timestamps of the one before it end."""

from dataclasses import replace
from typing import NamedTuple

from samewise.audio.recording import Recording, WindowReader
from samewise.audio.spectrogram import FRAME_SECONDS, Spectrogram
from samewise.backends.runner import Source
from samewise.decoding.request import Request, TimestampRule
from samewise.decoding.window import Window
from samewise.errors import ContextLengthError, InputError, Notice, some
from samewise.frontend.speech.segments import WindowText
from samewise.frontend.speech.special_tokens import Opening, SpecialTokens
from samewise.models.whisper import FRAMES_PER_POSITION
from samewise.outputs import Transcription
from samewise.settings import Setting


class SpeechModel(NamedTuple):
    tokens: SpecialTokens
    spectrogram: Spectrogram
    context: int
    median_filter_width: int

    @property
    def most_earlier_tokens(self) -> int:
        return self.context // 2 - 1

    def first_prompt(self, request: Request, *, has_timestamps: bool) -> Opening:
        """It refuses a request whose windows could lack room."""
        params, length = request.params, len(request.prompt_ids)
        if has_timestamps and params.structured_outputs:
            raise InputError(
                "structured_outputs cannot go with timestamps, which a recording longer than a window needs too. "
                "Leave it out, or transcribe short recordings without them."
            )
        opening = self.tokens.opening(params, has_timestamps=has_timestamps)
        if params.condition_on_prev_tokens and length and params.prompt_condition_type == "all-segments":
            length += self.most_earlier_tokens
        elif params.condition_on_prev_tokens:
            length = min(length, 1 + self.most_earlier_tokens)
        asked = params.max_tokens if params.settings["max_tokens"].source == "request" else None
        if (needed := length + len(opening.token_ids) + (asked or 1)) > self.context:
            raise ContextLengthError(
                f"The decoder holds {self.context} tokens, but its prompt takes {needed - (asked or 1)}, and the text "
                f"{f'max_tokens={asked}' if asked else 'at least 1'} more. Shorten the prompt, or ask for less.",
                self.context,
                needed,
            )
        return opening


class Transcriber:
    """`request` has the user's prompt as its `prompt_ids`."""

    def __init__(self, model: SpeechModel, request: Request, recording: Recording) -> None:
        params, self._window_frames = request.params, model.spectrogram.window_frames
        if recording.num_frames > self._window_frames and not params.return_timestamps:
            reason = f"a recording longer than {self._window_frames * FRAME_SECONDS:g} seconds is followed by them"
            is_asked = params.settings["return_timestamps"].source in ("request", "override")
            notices = [Notice("not_applied", f"Timestamps are on, since {reason}.")] * is_asked
            params = params.updated(*notices, return_timestamps=Setting(True, "default"))
        if params.settings["max_initial_timestamp_index"].source == "request" and not params.return_timestamps:
            params = params.updated(params.no_effect("max_initial_timestamp_index", "timestamps are off"))
        self._model, self._request, self.recording = model, replace(request, params=params), recording
        self._opening = model.first_prompt(self._request, has_timestamps=bool(params.return_timestamps))
        self._reader: WindowReader | None = None
        self._seek = 0
        self._max_length = None if params.why_unused("max_length") else params.max_length
        # With "first-segment" the prompt counts as the first of the earlier text.
        self._earlier: list[int] | None = None
        if request.prompt_ids and params.prompt_condition_type == "first-segment":
            self._earlier = request.prompt_ids[request.prompt_ids[0] == model.tokens.earlier_text :]
        self._trusts_earlier = params.condition_on_prev_tokens
        self._cut_off: list[str] = []
        self._notices = list(params.notices)
        self._weights_version: int | None = None

    def next_window(self) -> Window:
        """It reads the recording, and so takes a while."""
        model, request, params = self._model, self._request, self._request.params
        self._reader = reader = self._reader or WindowReader(
            self.recording, model.spectrogram.bins, self._window_frames
        )
        features = reader.window_at(self._seek).reshape(self._window_frames // FRAMES_PER_POSITION, -1)
        before = self._text_before()
        prompt = before + self._opening.token_ids
        values = {**self._lengths(len(prompt)), "detokenize": params.logprobs is not None}
        values |= {"logprobs_mode": "untempered_logprobs" if params.measures_windows else "raw_logprobs"}
        timestamps = TimestampRule(
            model.tokens.first_timestamp, (params.eos_token_id or [0])[0], params.max_initial_timestamp_index
        )
        request = replace(
            request,
            source=Source([], features),
            prompt_ids=prompt,
            params=params.updated(**{name: Setting(value, "request") for name, value in values.items()}),
            timestamps=timestamps if params.return_timestamps else None,
            alignment_heads=model.tokens.alignment_heads if params.times_tokens else (),
        )
        no_speech = model.tokens.no_timestamps and model.tokens.no_timestamps - 1
        return Window(request, len(before), self._seek, self._opening.languages, no_speech)

    def finish_window(self, window: Window, weights_version: int) -> Transcription:
        """What that window adds. The last one has the notices."""
        assert window.attempt
        model, params, recording = self._model, self._request.params, self.recording
        self._opening = self._opening._replace(token_ids=window.request.prompt_ids[window.start :], languages=[])
        language = model.tokens.language_in(self._opening.token_ids)
        frames = min(self._window_frames, recording.num_frames - self._seek)
        text = WindowText(window, model.tokens.first_timestamp, frames, reads_timestamps=self._opening.reads_timestamps)
        segments = text.segments(language, recording.num_sounding_frames - self._seek, model.median_filter_width)
        self._note(window, weights_version)
        for segment in segments:
            self._remember(segment.token_ids)
        # Text that took much chance to find would mislead the next window.
        self._trusts_earlier = params.condition_on_prev_tokens and window.attempt.temperature < 0.5
        self._seek += text.frames_done
        if finished := self._seek >= recording.num_frames:
            self.close()
        return Transcription(
            text="".join(segment.text for segment in segments),
            language=language,
            segments=segments,
            duration=recording.duration,
            seconds_done=recording.duration if finished else min(self._seek * FRAME_SECONDS, recording.duration),
            finished=finished,
            settings=params.settings,
            notices=self._all_notices() if finished else [],
            weights_version=weights_version,
        )

    def close(self) -> None:
        """Lets go of the recording's file."""
        self._reader = None

    def _text_before(self) -> list[int]:
        prompt, marker = self._request.prompt_ids, self._model.tokens.earlier_text
        if not self._trusts_earlier or self._earlier is None or marker is None:
            return prompt
        keeps_prompt = prompt and self._request.params.prompt_condition_type == "all-segments"
        return (prompt if keeps_prompt else [marker]) + self._earlier[-self._model.most_earlier_tokens :]

    def _remember(self, tokens: list[int]) -> None:
        """A window's last segment may end with the timestamp that would have opened the next."""
        opens_another = len(tokens) > 2 and tokens[-2] >= self._model.tokens.first_timestamp
        earlier = (self._earlier or []) + (tokens[:-1] if opens_another else tokens)
        self._earlier = earlier[-self._model.most_earlier_tokens :]

    def _lengths(self, prompt_length: int) -> dict[str, object]:
        params, context = self._request.params, self._model.context
        if self._max_length is None:
            most = params.max_tokens or context
        else:
            # transformers adds the prompt to max_length, and at each window again.
            self._max_length += min(prompt_length, self._model.most_earlier_tokens)
            most = max(self._max_length - prompt_length, 1)
        most = min(most, context - prompt_length)
        least = params.min_tokens if params.why_unused("min_length") else (params.min_length or 0) - prompt_length
        return {"max_tokens": most, "min_tokens": max(least, 0)}

    def _note(self, window: Window, weights_version: int) -> None:
        assert window.attempt
        when = f"{self._seek * FRAME_SECONDS:g} s"
        if window.attempt.sequence.finish_reason == "length" and not window.is_silent:
            self._cut_off.append(when)
        if self._weights_version not in (None, weights_version):
            self._notices.append(
                Notice("assumed", f"The weights were updated on the way: from {when} on it has the new ones.")
            )
        self._weights_version = weights_version

    def _all_notices(self) -> list[Notice]:
        if not self._cut_off:
            return self._notices
        text = (
            f"The text of the window at {some(self._cut_off)} reached the limit on its tokens. If it repeats itself, "
            "give fallback_temperatures and compression_ratio_threshold."
        )
        return [*self._notices, Notice("incomplete", text)]
