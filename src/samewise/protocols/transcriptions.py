"""OpenAI's transcriptions and translations."""

import math
from collections.abc import Iterable
from typing import Any

from samewise.errors import InputError, brief
from samewise.outputs import Logprob, Transcription, TranscriptionSegment, finite, ranked, to_jsonable
from samewise.protocols.dialect import Json, RequestBody, ServedModel, encode
from samewise.protocols.form_fields import read_fields
from samewise.protocols.subtitles import to_srt, to_vtt
from samewise.settings.fields import ALL_BY_ANY_NAME
from samewise.settings.foreign import FOREIGN
from samewise.settings.kinds import FLAG, MAPPING, PRIORITY, Kind, list_of, one_of, text
from samewise.tokenization.spoken_languages import NAMES, code_of

NOTICES_HEADER, SEED_HEADER = "x-samewise-notices", "x-samewise-seed"
_MOST_HEADER_BYTES = 3000  # A proxy may allow only 4 KB for a reply's whole head.
_AUDIO_TOKENS_PER_SECOND = 50  # The encoder's positions.

_MEDIA_TYPES = {
    "json": "application/json",
    "verbose_json": "application/json",
    "text": "text/plain",
    "srt": "text/plain",
    "vtt": "text/vtt",
}
_FORMAT = one_of(*_MEDIA_TYPES)
_GRANULARITIES = list_of(one_of("segment", "word"), "a list of segment, word or both")
_INCLUDE = list_of(one_of("logprobs"), "a list with only logprobs in it")
_LANGUAGES = list_of(text(64), "one language, or left out to have it detected among them all", most=1024)
_KINDS: dict[str, Kind[Any]] = {
    **dict.fromkeys(FOREIGN, MAPPING),  # Read as JSON, to tell whether their values are harmless.
    **{name: field.kind for name, field in ALL_BY_ANY_NAME.items()},
    "stream": FLAG,
    "explain": FLAG,
    "priority": PRIORITY,
}
_NO_SPEAKERS = "Whisper does not tell speakers apart."
_LACKING = {
    "known_speaker_names": f"{_NO_SPEAKERS} Leave it out.",
    "known_speaker_references": f"{_NO_SPEAKERS} Leave it out.",
    "keywords": "Write them into prompt.",
}


class TranscriptionExchange:
    """Reads one request's fields, and writes its reply. It is no `Dialect`, since it has no prompts and no choices."""

    def __init__(self, model: ServedModel, fields: Iterable[tuple[str, str]], *, translates: bool) -> None:
        self._model, self._notices, self._has_text = model, list[str](), False
        body = RequestBody(read_fields(fields, _KINDS))
        name = body.take("model", str)
        name = model.check_name(None if name == "whisper-1" and name not in model.adapters else name)
        self._adapter = name if name in model.adapters else None
        self._priority = body.take("priority", object)
        self.streams, self.explains = body.flag("stream"), body.flag("explain")
        self._format = self._take_format(body)
        self._refuse_lacking(body)
        granularities, include, languages = (
            kind.parse(name, body.take(name, object) or [])
            for name, kind in (
                ("timestamp_granularities", _GRANULARITIES),
                ("include", _INCLUDE),
                ("languages", _LANGUAGES),
            )
        )
        self.settings = body.settings(self._notices, for_speech=True)
        self._gives_logprobs = bool(include) or "logprobs" in self.settings
        self._choose_language(languages)
        if translates and self.settings.setdefault("task", "translate") != "translate":
            raise InputError("task is transcribe, but this route translates. Use /v1/audio/transcriptions.")
        self._note_what_is_not_shown()
        self._choose_timestamps(granularities)
        if self._format == "verbose_json" or include:
            self.settings.setdefault("logprobs", 0)  # It also gives each segment's avg_logprob and no_speech_prob.

    @property
    def keywords(self) -> Json:
        """For `AsyncLLM.transcribe`."""
        return {"priority": self._priority, "lora_request": self._adapter, **self.settings}

    @property
    def media_type(self) -> str:
        return _MEDIA_TYPES[self._format]

    def reply(self, result: Transcription) -> Json | str:
        if self._format == "text":
            return result.text.lstrip() + "\n"
        if self._format in ("srt", "vtt"):
            return (to_srt if self._format == "srt" else to_vtt)(result)
        usage = {"type": "duration", "seconds": result.duration}
        return {"text": result.text.lstrip(), **self._details(result, 0), "usage": usage, **self._summary(result)}

    def headers(self, result: Transcription) -> dict[str, str]:
        """For what a reply that is not JSON has no place for."""
        if self._is_json:
            return {}
        notices = self._all_notices(result)
        while len(encode(notices)) > _MOST_HEADER_BYTES:
            notices[-2:] = ["There are more notices. Ask for json to see them all."]
        headers = {NOTICES_HEADER: encode(notices).decode()} if notices else {}
        return headers | ({SEED_HEADER: str(seed["seed"])} if (seed := _seed(result)) else {})

    def delta(self, piece: Transcription, segments_before: int) -> Json:
        """One window's event. A silent window has one too, which shows the progress."""
        new = piece.text if self._has_text else piece.text.lstrip()
        self._has_text |= bool(new)
        return {
            "type": "transcript.text.delta",
            "delta": new,
            "seconds_done": piece.seconds_done,
            "duration": piece.duration,
            **self._details(piece, segments_before),
            **_seed(piece),
        }

    def done(self, result: Transcription) -> Json:
        """This event's usage can only be in tokens."""
        read, written = math.ceil(result.duration * _AUDIO_TOKENS_PER_SECOND), len(result.token_ids)
        return {
            "type": "transcript.text.done",
            "text": result.text.lstrip(),
            **self._logprobs(result),
            "usage": {"type": "tokens", "input_tokens": read, "output_tokens": written, "total_tokens": read + written},
            **self._summary(result),
        }

    @property
    def _is_json(self) -> bool:
        return self.streams or self._format.endswith("json")

    def _take_format(self, body: RequestBody) -> str:
        given = body.take("response_format", str) or "json"
        if given == "diarized_json":
            raise InputError(f"response_format diarized_json is not supported. {_NO_SPEAKERS} Use verbose_json.")
        if self.streams and given in ("srt", "vtt"):
            raise InputError(f"{given} cannot be streamed. Leave out stream, or stream verbose_json for its segments.")
        return _FORMAT.parse("response_format", given)

    def _refuse_lacking(self, body: RequestBody) -> None:
        for name, advice in _LACKING.items():
            if body.take(name, object):
                raise InputError(f"{name} is not supported. {advice}")
        if (strategy := body.take("chunking_strategy", object)) == "auto":
            self._notices.append("chunking_strategy has no effect: Whisper's own timestamps say where to cut.")
        elif strategy:
            raise InputError(
                "chunking_strategy is not supported, since samewise has no voice detector. Leave it out. "
                "no_speech_threshold with logprob_threshold skips silence."
            )

    def _choose_language(self, languages: list[str]) -> None:
        named = [*languages, *filter(None, [self.settings.get("language")])]
        if len(set(map(code_of, named))) > 1:
            raise InputError(f"The request names the languages {brief(named)}. Give one, or none to have it detected.")
        if named:
            self.settings["language"] = named[0]

    def _choose_timestamps(self, granularities: list[str]) -> None:
        if granularities and self._format != "verbose_json":
            raise InputError(f"timestamp_granularities needs response_format verbose_json, not {self._format}.")
        if self._format in ("json", "text"):
            return
        wanted = "word" if "word" in granularities else True
        if (given := self.settings.setdefault("return_timestamps", wanted)) != wanted and granularities:
            raise InputError(
                f"timestamp_granularities is {brief(granularities)}, and return_timestamps is {brief(given)}. "
                "Give only one."
            )

    def _note_what_is_not_shown(self) -> None:
        timestamps, is_verbose = self.settings.get("return_timestamps"), self._format == "verbose_json"
        times_tokens = timestamps == "word" or self.settings.get("return_token_timestamps")
        for what, is_missing, better in (
            ("settings", self.explains and not self._is_json, "json"),
            ("logprobs", self._gives_logprobs and not self._is_json, "json"),
            ("times of segments", timestamps and self._format in ("json", "text"), "verbose_json"),
            ("times of words", times_tokens and not is_verbose, "verbose_json"),
        ):
            if is_missing:
                self._notices.append(f"response_format {self._format} does not show the {what}. Use {better}.")

    def _details(self, result: Transcription, first_id: int) -> Json:
        if self._format != "verbose_json":
            return self._logprobs(result)
        details = {"segments": [_segment(number, each) for number, each in enumerate(result.segments, first_id)]}
        if result.settings["return_timestamps"].value == "word" or result.settings["return_token_timestamps"].value:
            details["words"] = [
                {"word": each.text.strip(), "start": each.start, "end": each.end} for each in result.words
            ]
        return details | self._logprobs(result)

    def _logprobs(self, result: Transcription) -> Json:
        """Of the text's tokens, and so of no timestamp."""
        if not self._gives_logprobs:
            return {}
        tokenizer, most = self._model.tokenizer, self.settings["logprobs"]

        def described(token: int, entries: dict[int, Logprob]) -> Json:
            spelling = {"token": tokenizer.token_text(token), "bytes": list(tokenizer.token_bytes(token))}
            return {**spelling, "logprob": finite(entries[token].logprob)}

        def position(token: int, entries: dict[int, Logprob]) -> Json:
            likeliest = [described(other, entries) for other in ranked(entries)[:most]]
            return described(token, entries) | ({"top_logprobs": likeliest} if most else {})

        pairs = (pair for each in result.segments for pair in zip(each.token_ids, each.logprobs or (), strict=True))
        return {"logprobs": [position(*pair) for pair in pairs if pair[0] < self._model.first_timestamp]}

    def _summary(self, result: Transcription) -> Json:
        fields: Json = {"languages": [{"code": result.language}] if result.language else []}
        if self._format == "verbose_json":
            task = result.settings["task"].value or "transcribe"
            written = "en" if task == "translate" else result.language or "unknown"
            fields |= {"task": task, "language": NAMES.get(written, written), "duration": result.duration}
        fields |= {**_seed(result), "notices": self._all_notices(result), "weights_version": result.weights_version}
        return fields | ({"settings": to_jsonable(result.settings)} if self.explains else {})

    def _all_notices(self, result: Transcription) -> list[str]:
        return list(dict.fromkeys([*self._notices, *result.notices]))


def _segment(number: int, segment: TranscriptionSegment) -> Json:
    names = ("seek", "start", "end", "text", "temperature", "avg_logprob", "compression_ratio", "no_speech_prob")
    fields = {
        "id": number,
        **{name: to_jsonable(getattr(segment, name)) for name in names},
        "tokens": segment.token_ids,
    }
    return fields | ({} if segment.token_timestamps is None else {"token_timestamps": segment.token_timestamps})


def _seed(result: Transcription) -> Json:
    """The field that lets a client replay a sampled transcript."""
    is_sampled = result.settings["do_sample"].value or any(each.temperature for each in result.segments)
    return {"seed": result.settings["seed"].value} if is_sampled else {}
