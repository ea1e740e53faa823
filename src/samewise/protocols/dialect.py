"""What every dialect has in common."""

import io
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from samewise.errors import ContextLengthError, InputError, SamewiseError, brief, some, suggestion
from samewise.outputs import RequestOutput, to_jsonable
from samewise.settings.fields import ALL_BY_ANY_NAME, BY_ANY_NAME, GenerationSettings, read_values
from samewise.settings.foreign import FOREIGN
from samewise.settings.layers import values_of
from samewise.tokenization import Tokenizer

Json = dict[str, Any]
T = TypeVar("T")

_KIND_WORDS = {bool: "true or false", int: "an integer", str: "a text", dict: "an object", list: "a list"}
_MOST_NAMED = 10
# What the clients and guides of servers with one model send for its name: InferenceClient's, TGI's and LMI's.
_PLACEHOLDERS = ("dummy", "tgi", "-", "model", "lmi")

# Fields that would change the answer, and that we cannot honour. Empty or false is harmless.
_LACKING = {
    "tools": "Send them to /v1/chat/completions or /v1/responses.",
    "functions": "Send them to /v1/chat/completions, as tools.",
    **dict.fromkeys(
        ("audio", "prompt_embeds", "mm_processor_kwargs", "web_search_options"), "samewise takes and gives text only."
    ),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), "Use structured_outputs."),
    "suffix": "samewise does not fill in a middle.",
    "watermark": "samewise does not watermark.",
    "cache_salt": "Start the server with --no-enable-prefix-caching to share nothing.",
    "chat_template": "Start the server with --chat-template.",
}


class HttpError(SamewiseError):
    """`status` is OpenAI's; a dialect may translate it."""

    def __init__(
        self, status: int, message: str, *, retry_after: int | None = None, overflow: ContextLengthError | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.retry_after, self.overflow = status, retry_after, overflow


@dataclass(frozen=True)
class ServedModel:
    """What a dialect needs to know."""

    names: list[str]
    tokenizer: Tokenizer
    is_encoder_decoder: bool
    tgi_compat: bool = False
    output_formatter: str = "json"
    max_n: int = 1 << 24
    adapters: Sequence[str] = ()
    """The names in `lora_modules`. A client can name no other, and no path."""
    first_timestamp: int = 0
    """Of a model for speech: the tokens from this one on are times."""

    def check_name(self, name: str | None) -> str:
        """Returns the name for the reply."""
        if name and name in (*self.names, *self.adapters):
            return name
        if name and name not in _PLACEHOLDERS:
            adapters = f", or an adapter: {some(map(brief, self.adapters), _MOST_NAMED)}" if self.adapters else ""
            raise HttpError(404, f"There is no model {brief(name)} here. Use {brief(self.names[0])}{adapters}.")
        return self.names[0]

    def check_adapter(self, field: str, name: object) -> str | None:
        """An empty name is the model without an adapter."""
        if name and (not isinstance(name, str) or name not in self.adapters):
            served = f"Use one of these: {some(map(brief, self.adapters), _MOST_NAMED)}"
            advice = served if self.adapters else "Start the server with --lora-modules"
            raise InputError(f"{field} is {brief(name)}, but there is no such adapter here. {advice}.")
        return str(name) if name else None


class RequestBody:
    """A JSON object whose fields are taken one by one. What is left over must be settings."""

    def __init__(self, given: Mapping[str, Any], *, refuses_misspellings: bool = False) -> None:
        self._left = {name: value for name, value in given.items() if value is not None}
        self._refuses_misspellings = refuses_misspellings

    def take(self, name: str, kind: type[T]) -> T | None:
        value = self._left.pop(name, None)
        if value is not None and kind is not object and type(value) is not kind:
            raise InputError(f"{name} is {brief(value)}, but must be {_KIND_WORDS[kind]}.")
        return value  # type: ignore[no-any-return]

    def peek(self, name: str) -> Any:
        return self._left.get(name)

    def flag(self, name: str) -> bool:
        return bool(self.take(name, bool))

    def drop(self, *names: str) -> None:
        for name in names:
            self._left.pop(name, None)

    def ignore_rest(self, notices: list[str], *, within: str) -> None:
        """For an object that holds no settings."""
        notices += [f"The field {brief(name)} of {within} is ignored." for name in list(self._left)[:_MOST_NAMED]]

    def need(self, name: str) -> Any:
        if name not in self._left:
            raise InputError(f"The request has no {name}.{suggestion(name, self._left) and ' Check its spelling.'}")
        return self._left.pop(name)

    def settings(self, notices: list[str], *, for_speech: bool = False) -> Json:
        """Real clients send extras, so an unknown field is only a notice."""
        for name, advice in _LACKING.items():
            if self._left.pop(name, None):
                raise InputError(f"{name} is not supported. {advice}")
        known = ALL_BY_ANY_NAME if for_speech else BY_ANY_NAME
        unknown = [name for name in self._left if name not in known and name not in FOREIGN]
        for name in unknown[:_MOST_NAMED]:
            if (hint := suggestion(name, known)) and self._refuses_misspellings:
                raise InputError(f"There is no field {brief(name)}.{hint}")
            notices.append(f"The field {brief(name)} is ignored.{hint}")
        if len(unknown) > _MOST_NAMED:
            notices.append(f"{len(unknown) - _MOST_NAMED} more fields are ignored.")
        given = {name: value for name, value in self._left.items() if name in known or name in FOREIGN}
        return read_values(given, for_speech=for_speech)


class ParsedRequest(NamedTuple):
    """The arguments of `AsyncLLM.submit`."""

    prompts: list[Any]
    settings: Json
    stream: bool
    chat_style: Json | None = None
    """For conversations: the keywords for their template."""


class Dialect(ABC):
    """Reads one request, and writes its reply."""

    overloaded_status = 503
    uses_events = True
    """Server-sent events, or else JSON lines."""
    body_bytes = 0
    """The size of the request, if it came over HTTP."""
    adapter: str | list[str | None] | None = None
    """The name of one for all the prompts, or of one for each."""

    def __init__(self, model: ServedModel, body: RequestBody, request_id: str) -> None:
        self.model, self.request_id, self.tokenizer = model, request_id, model.tokenizer
        self.notices: list[str] = []
        self._settings: dict[str, GenerationSettings] = {}
        self.explains = body.flag("explain")
        self.priority = body.take("priority", object)
        """As it was given, for the engine's frontend to check."""
        self.take_adapter(body)
        self.request = self.read(body)

    def take_adapter(self, body: RequestBody) -> None:
        """TGI's field and LMI's two. The last may hold a name for each prompt."""
        for field in ("adapter_id", "adapter", "adapters"):
            if isinstance(given := body.take(field, object), list) and len(given) > 1:
                self.choose_adapter([self.model.check_adapter(field, name) for name in given])
            else:
                self.choose_adapter(
                    self.model.check_adapter(field, given[0] if given and isinstance(given, list) else given)
                )

    def choose_adapter(self, chosen: str | list[str | None] | None) -> None:
        if chosen and self.adapter not in (None, chosen):
            raise InputError(
                f"The request names the adapters {brief(self.adapter)} and {brief(chosen)}. Give only one."
            )
        self.adapter = chosen or self.adapter

    @abstractmethod
    def read(self, body: RequestBody) -> ParsedRequest: ...

    @abstractmethod
    def reply(self, results: Sequence[RequestOutput]) -> Any: ...

    @abstractmethod
    def chunks(self, index: int, delta: RequestOutput, so_far: RequestOutput) -> Iterator[Json]:
        """`so_far` has this prompt's whole outputs, up to and with this delta."""

    def opening(self) -> bytes:
        """The start of a stream."""
        return b""

    def closing(self, results: Sequence[RequestOutput]) -> bytes:
        """The end of a stream. There are no results after a failure."""
        return b""

    @classmethod
    @abstractmethod
    def error(cls, status: int, message: str) -> tuple[int, Json]: ...

    @classmethod
    @abstractmethod
    def overflow_error(cls, overflow: ContextLengthError) -> tuple[int, Json]:
        """In the words by which this dialect's clients know to shorten the prompt."""

    def late_error(self, status: int, message: str) -> Json:
        return self.error(status, message)[1]

    def frame(self, chunk: Json) -> bytes:
        return b"data: %s\n\n" % encode(chunk) if self.uses_events else encode(chunk) + b"\n"

    def settings_of(self, result: RequestOutput) -> GenerationSettings:
        """Kept, since a stream asks at every token."""
        if result.request_id not in self._settings:
            self._settings[result.request_id] = values_of(result.settings)
        return self._settings[result.request_id]

    def seed_of(self, result: RequestOutput) -> Json:
        """The field that lets a client replay a sampled answer."""
        settings = self.settings_of(result)
        return {"seed": settings.seed} if settings.do_sample else {}

    def provenance(self, results: Sequence[RequestOutput]) -> Json:
        """What makes a reply say how it came about. With several prompts, the settings are the first one's."""
        notices = dict.fromkeys([*self.notices, *(notice for result in results for notice in result.notices)])
        fields: Json = {"notices": list(notices), "weights_version": results[0].weights_version}
        return fields | ({"settings": to_jsonable(results[0].settings)} if self.explains else {})


_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"))


def encode(value: Any) -> bytes:
    # In ASCII, so that no client splits a line at U+2028.
    return _ENCODER.encode(value).encode()


def encode_in_turns(value: Any) -> bytes:
    """The same bytes, more slowly, but other threads get the GIL meanwhile."""
    written = io.BytesIO()
    for piece in _ENCODER.iterencode(value):
        written.write(piece.encode())
    return written.getvalue()


def merge_setting(settings: Json, name: str, value: Any, field: str) -> None:
    """Adds a dialect's own field under the setting's name."""
    if value is not None and settings.setdefault(name, (value := read_values({name: value})[name])) != value:
        raise InputError(f"{field} and {name} are two names for one setting. Give only one.")
