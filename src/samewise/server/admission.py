"""The server's limits on what one request, and all of them together, may ask of the engine."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from samewise.errors import InputError
from samewise.frontend.async_call import Call
from samewise.protocols.dialect import Dialect, HttpError, Json
from samewise.server.config import ServerConfig
from samewise.settings.fields import FIELDS, GenerationSettings

_RETRY_SECONDS = 1


@dataclass(eq=False)
class Ticket:
    prompts: int
    sequences_each: int
    call: Call | None = None

    @property
    def load(self) -> int:
        """What the engine has finished takes no place in the queue, whether the client has read it or not."""
        return self.sequences_each * (self.prompts if self.call is None else self.call.unfinished)


@dataclass(eq=False)
class UploadTicket:
    size: int = 0
    """The bytes that have arrived."""


class Admission:
    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._tickets: set[Ticket] = set()
        self._upload_bytes = 0

    def check(self, dialect: Dialect) -> Ticket:
        return self.check_settings(dialect.request.settings, len(dialect.request.prompts), explains=dialect.explains)

    def check_settings(self, settings: Json, prompts: int, *, explains: bool) -> Ticket:
        """The limits on one request. Any thread may call it."""
        config = self._config
        asked = GenerationSettings(**{name: value for name, value in settings.items() if name in FIELDS})
        samples = max(asked.n, asked.best_of or 1)
        beams = max(asked.num_beams, samples if asked.use_beam_search else 1)
        ticket, logprobs = Ticket(prompts, max(samples, beams)), [asked.logprobs or 0, asked.prompt_logprobs or 0]
        settings_bytes = _settings_bytes(settings, explains) * (ticket.load if explains else prompts)
        # Each beam keeps a candidate for every token that could end it, and one prompt's beams cannot be split.
        candidates = beams * (len(asked.stop_token_ids or ()) + len(asked.eos_token_id or ())) if beams > 1 else 0
        for what, value, limit, flag in (
            ("The number of prompts", prompts, config.max_prompts, "max-prompts"),
            ("n or best_of", samples, config.max_n, "max-n"),
            ("The number of beams", beams, config.max_beams, "max-beams"),
            ("The number of sequences over all prompts", ticket.load, config.max_queue, "max-queue"),
            *(("The number of logprobs", count, config.max_logprobs, "max-logprobs") for count in logprobs),
            ("Sequences times logprobs", ticket.load * max(logprobs), config.max_total_logprobs, "max-total-logprobs"),
            ("Beams times stop tokens", candidates, config.max_total_logprobs, "max-total-logprobs"),
            (
                "The size of the settings' copies",
                settings_bytes,
                config.max_total_settings_bytes,
                "max-total-settings-bytes",
            ),
        ):
            if not 0 <= value <= limit:
                raise InputError(f"{what} is {value}, and this server's limit is {limit} (--{flag}).")
        return ticket

    def check_room(self, ticket: Ticket, status: int) -> None:
        """The largest request does not count against smaller ones, or one could fill the queue and shut all out."""
        loads = [other.load for other in self._tickets]
        largest = max(loads, default=0)
        if ticket.load + sum(loads) - largest * (largest > ticket.load) > self._config.max_queue:
            message = f"The queue is full, at {self._config.max_queue} sequences. Try again shortly."
            raise HttpError(status, message, retry_after=_RETRY_SECONDS)

    def check_room_for_recording(self, ticket: Ticket) -> None:
        """However small its file, each holds a decoder and a window's features. A Whisper has no other tickets."""
        if len(self._tickets) >= (limit := self._config.max_recordings):
            message = f"The server is at its limit of {limit} recordings (--max-recordings). Try again shortly."
            raise HttpError(503, message, retry_after=_RETRY_SECONDS)
        self.check_room(ticket, 503)

    def add_upload_bytes(self, ticket: UploadTicket, count: int) -> None:
        """Bytes count as they arrive, so a client that only announces a large file takes no room."""
        if self._upload_bytes + count > (limit := self._config.max_total_upload_bytes):
            message = f"Uploads fill the server's limit of {limit} bytes (--max-total-upload-bytes). Try again shortly."
            raise HttpError(503, message, retry_after=_RETRY_SECONDS)
        ticket.size += count
        self._upload_bytes += count

    @contextmanager
    def uploading(self) -> Iterator[UploadTicket]:
        ticket = UploadTicket()
        try:
            yield ticket
        finally:
            self._upload_bytes -= ticket.size

    @contextmanager
    def holding(self, ticket: Ticket) -> Iterator[None]:
        self._tickets.add(ticket)
        try:
            yield
        finally:
            self._tickets.remove(ticket)


def _settings_bytes(settings: Json, explains: bool) -> int:
    """Each prompt's sampler has its own copy of the lists. The prompts share a constraint, but `explain` repeats it."""
    return len(json.dumps(settings if explains else {**settings, "structured_outputs": None}))
