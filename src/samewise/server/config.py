"""The server's own options, declared once."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from samewise.errors import InputError
from samewise.settings.fields import Field
from samewise.settings.kinds import Flag, Integer, Many, OneOf, Text

MAX_NESTING = 80

_TEXTS = Many(Text(), "texts")


class _Origins(Many):
    def _convert(self, value: Any) -> list[Any]:
        """vLLM's flag takes a JSON list."""
        origins = [
            origin for text in super()._convert(value) for origin in (json.loads(text) if text[0] == "[" else [text])
        ]
        if not all(re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s]+", origin) for origin in origins):
            raise ValueError
        return origins


# fmt: off
SERVER_OPTIONS = [
    Field("host", Text(), "127.0.0.1", "The address to listen on."),
    Field("port", Integer(0, 65535), 8000, "The port; 0 takes a free one."),
    Field("served_model_name", _TEXTS, None, "What clients call the model. Unset: MODEL."),
    Field("api_key", _TEXTS, None, "Guards every route but health. Also read from SAMEWISE_API_KEY."),
    Field("allowed_origins", _Origins(Text(), "origins such as https://example.com, or *"), None,
          "An origin whose pages may call the server, or *. Unset: none."),
    Field("tgi_compat", Flag(), False, "Give LMI's routes TGI's framing: an array, and events."),
    Field("output_formatter", OneOf("jsonlines", "sse", spellings={"json": "jsonlines"}), "jsonlines",
          "How LMI's routes frame a stream."),
    Field("max_body_bytes", Integer(1, 1 << 32), 8 << 20, "The largest request."),
    Field("max_prompts", Integer(1), 256, "The most prompts in a request."),
    Field("max_n", Integer(1), 128, "The largest n or best_of."),
    Field("max_beams", Integer(1), 32, "The most beams."),
    Field("max_logprobs", Integer(0), 20, "The most logprobs for a token."),
    Field("max_total_logprobs", Integer(1), 2048, "The most logprobs for a position, over all a request's sequences."),
    Field("max_queue", Integer(1), 1024, "The most sequences (prompts times n or beams) running or waiting."),
    Field("enable_weight_routes", Flag(), False, "Let clients update the weights, sleep and wake. Needs an API key."),
    Field("max_update_bytes", Integer(1, 1 << 50), 32 << 30, "The largest update of the weights."),
    Field("drain_seconds", Integer(0), 25, "How long requests may go on after SIGTERM."),
    Field("log_prompts", Flag(), False, "Log the start of each prompt."),
]
# fmt: on


@dataclass(frozen=True)
class Config:
    host: str
    port: int
    served_model_name: list[str] | None
    api_key: list[str] | None
    allowed_origins: list[str] | None
    tgi_compat: bool
    output_formatter: str
    max_body_bytes: int
    max_prompts: int
    max_n: int
    max_beams: int
    max_logprobs: int
    max_total_logprobs: int
    max_queue: int
    enable_weight_routes: bool
    max_update_bytes: int
    drain_seconds: int
    log_prompts: bool

    def __post_init__(self) -> None:
        if self.enable_weight_routes and not self.api_key:
            raise InputError(
                "--enable-weight-routes would let anyone replace the model. Give --api-key, or set SAMEWISE_API_KEY."
            )

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Config":
        return cls(
            **{o.name: o.kind.parse(o.name, given[o.name]) if o.name in given else o.default for o in SERVER_OPTIONS}
        )
