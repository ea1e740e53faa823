"""The server's own options, declared once."""

import json
from dataclasses import dataclass, replace
from typing import Any

from samewise.errors import InputError
from samewise.settings.kinds import FLAG, declare, fields_of, integer, list_of, one_of, text

_TEXTS = list_of(text(), "texts")


def _split_json_lists(value: Any) -> list[Any]:
    """vLLM's flag takes a JSON list."""
    return [
        each for given in _TEXTS.prepare(value) for each in (json.loads(given) if str(given)[:1] == "[" else [given])
    ]


_ORIGIN = text(pattern=r"^(\*|[a-z][\w+.-]*://[^/\s]+)$")
_ORIGINS = replace(list_of(_ORIGIN, "origins such as https://example.com, or *"), prepare=_split_json_lists)


# fmt: off
@dataclass(frozen=True)
class ServerConfig:
    host: str = declare(text(), "127.0.0.1", "The address to listen on.")
    port: int = declare(integer(0, 65535), 8000, "The port; 0 takes a free one.")
    served_model_name: list[str] | None = declare(_TEXTS, None, "What clients call the model. Unset: MODEL.")
    api_key: list[str] | None = declare(_TEXTS, None,
        "Guards every route but health and the playground's page. Also read from SAMEWISE_API_KEY or VLLM_API_KEY.")
    allowed_origins: list[str] | None = declare(_ORIGINS, None,
        "An origin whose pages may call the server, or *. Unset: none.")
    tgi_compat: bool = declare(FLAG, False, "Give LMI's routes TGI's framing: an array with details, and events.")
    output_formatter: str = declare(one_of("json", "jsonlines", "sse"), "json",
        "jsonlines and sse make LMI's routes stream unasked, as JSON lines or as events.")
    max_body_bytes: int = declare(integer(1, 1 << 32), 8 << 20, "The largest request without a recording.")
    max_upload_bytes: int = declare(integer(1, 1 << 40), 128 << 20, "The largest request with a recording.")
    max_total_upload_bytes: int = declare(integer(1, 1 << 50), 1 << 30,
        "The most bytes of recordings in memory, over all the requests that are arriving, waiting or running.")
    max_audio_seconds: int = declare(integer(1), 7200, "The longest recording, once it is decoded.")
    max_recordings: int = declare(integer(1), 128, "The most recordings running or waiting.")
    max_prompts: int = declare(integer(1), 256, "The most prompts in a request.")
    max_n: int = declare(integer(1), 128, "The largest n or best_of.")
    max_beams: int = declare(integer(1), 32, "The most beams.")
    max_logprobs: int = declare(integer(0), 20, "The most logprobs for a token.")
    max_total_logprobs: int = declare(integer(1), 2048,
        "The most logprobs for a position, over all a request's sequences. Also the most beams times stop tokens.")
    max_total_settings_bytes: int = declare(integer(1, 1 << 50), 128 << 20,
        "The most bytes of a request's settings, counted once for each prompt, or with explain for each sequence.")
    max_queue: int = declare(integer(1), 1024, "The most sequences (prompts times n or beams) running or waiting.")
    enable_weight_routes: bool = declare(FLAG, False,
        "Let clients update the weights, sleep and wake. Needs an API key.")
    max_update_bytes: int = declare(integer(1, 1 << 50), 32 << 30, "The largest update of the weights.")
    drain_seconds: int = declare(integer(0), 25, "How long requests may go on after SIGTERM.")
    log_prompts: bool = declare(FLAG, False, "Log the start of each prompt.")

    def __post_init__(self) -> None:
        if self.enable_weight_routes and not self.api_key:
            raise InputError(
                "--enable-weight-routes would let anyone replace the model. Give --api-key, or set SAMEWISE_API_KEY."
            )
        if self.max_upload_bytes > self.max_total_upload_bytes:
            raise InputError(
                f"--max-upload-bytes is {self.max_upload_bytes}, which is above --max-total-upload-bytes "
                f"({self.max_total_upload_bytes}). Raise that one too, or lower this."
            )
# fmt: on


SERVER_OPTIONS = fields_of(ServerConfig)
