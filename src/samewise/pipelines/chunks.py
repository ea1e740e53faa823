"""A transcript's text and chunks, as transformers' pipeline reads them from its tokens.

That pipeline does not know where each window began, and works it out from the timestamps. So its chunks are not always
the transcript's segments.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from samewise.frontend.model_spec import ModelSpec
from samewise.frontend.speech.special_tokens import SpecialTokens
from samewise.frontend.speech.words import TimedToken, to_words
from samewise.outputs import Transcription
from samewise.tokenization.spoken_languages import CODES, NAMES

_STEP_SECONDS, _WINDOW_SECONDS = 0.02, 30


@dataclass
class _Chunk:
    language: str | None
    """Its English name."""
    start: float | None = None
    end: float | None = None
    tokens: list[TimedToken] = field(default_factory=list)


class _Clock:
    """A timestamp that goes back belongs to a new window."""

    def __init__(self) -> None:
        self._window_start, self._last, self._before_last = 0.0, 0.0, 0.0

    def time_of(self, steps: int, *, follows_pair: bool) -> float:
        seconds = steps * _STEP_SECONDS
        if seconds < self._last and follows_pair:
            self._window_start, self._last = self._window_start + self._before_last, self._before_last
        elif seconds < self._last:
            self._window_start += _WINDOW_SECONDS
        self._before_last, self._last = self._last, seconds
        return round(self._window_start + seconds, 2)


class ChunkReader:
    def __init__(self, spec: ModelSpec, tokens: SpecialTokens) -> None:
        self._tokenizer, self._first_timestamp, self._languages = (
            spec.tokenizer,
            tokens.first_timestamp,
            tokens.languages,
        )
        self._names = {token: NAMES.get(code) for code, token in tokens.languages.items()}
        checkpoint = spec.checkpoint
        self._lists_languages = bool((checkpoint.files.read_json("generation_config.json") or {}).get("lang_to_id"))
        self._tokenizers_language = (checkpoint.tokenizer_files.read_json("tokenizer_config.json") or {}).get(
            "language"
        )

    def read(self, result: Transcription, timestamps: bool | str, *, names_language: bool) -> dict[str, Any]:
        ids = result.token_ids
        if names_language and self._lists_languages and result.language in self._languages:
            # This also shifts the times of the words by a token, as it does in transformers.
            ids.insert(0, self._languages[result.language or ""])
        times = [time for segment in result.segments for time in segment.token_timestamps or ()]
        chunks = list(self._chunks(ids, times, parts_languages=not timestamps))
        texts = [self._tokenizer.decode([each.token for each in chunk.tokens], False) for chunk in chunks]
        records: list[dict[str, Any]] = []
        for chunk, text in zip(chunks, texts, strict=True):
            language = {"language": chunk.language} if names_language else {}
            if timestamps == "word":
                code = CODES.get(chunk.language or str(self._tokenizers_language))
                words = to_words(chunk.tokens, self._tokenizer, code)
                records += [{"text": word.text, "timestamp": (word.start, word.end), **language} for word in words]
            else:
                records.append(
                    {**language, **({"timestamp": (chunk.start, chunk.end)} if timestamps else {}), "text": text}
                )
        return {"text": "".join(texts), **({"chunks": records} if timestamps or names_language else {})}

    def _chunks(self, ids: list[int], times: list[float], *, parts_languages: bool) -> Iterator[_Chunk]:
        chunk, clock, first = _Chunk(None), _Clock(), self._first_timestamp
        # A token runs from the time of the one before it to its own.
        bounds = [0.0, *times]
        bounds += bounds[-1:] * (len(ids) - len(times))
        for index, token in enumerate(ids):
            if language := self._names.get(token):
                if parts_languages and chunk.language not in (None, language):
                    yield chunk
                    chunk = _Chunk(language)
                chunk.language = language
            elif token >= first:
                follows_pair = index < 2 or min(ids[index - 2 : index]) >= first
                time = clock.time_of(token - first, follows_pair=follows_pair)
                if chunk.start is None:
                    chunk.start = time
                elif time != chunk.start:
                    chunk.end = time
                    yield chunk
                    chunk = _Chunk(chunk.language)
            elif token not in self._tokenizer.special_ids:
                chunk.tokens.append(TimedToken(token, bounds[index], bounds[index + 1]))
        if chunk.tokens:
            yield chunk
