"""LMI's routes, which take plain text too, and choose their dialect by the body's keys."""

from contextlib import suppress
from email.message import EmailMessage

from starlette.requests import Request

from samewise.errors import InputError, brief
from samewise.protocols.dialect import Dialect, Json
from samewise.protocols.lmi import Lmi
from samewise.protocols.openai import Chat, Completions
from samewise.protocols.tgi import Tgi
from samewise.server.bodies import parse_body
from samewise.server.routes.generation import GenerationRoute

_ADAPTER_HEADERS = ("adapter", "x-amzn-sagemaker-adapter-identifier")


class InvocationRoute(GenerationRoute):
    def parse(self, request: Request, data: bytes) -> Json:
        model = self._state.model
        name = model.check_name(request.path_params.get("model"))
        if request.headers.get("content-type", "").lower().startswith("text/plain"):
            header = EmailMessage()
            header.set_raw("content-type", request.headers["content-type"])
            body = _plain_body(data, header.get_content_charset("utf-8"))
        else:
            body = parse_body(data)
        named = [*map(request.headers.get, _ADAPTER_HEADERS), name if name in model.adapters else None]
        if len(adapters := set(filter(None, named))) > 1:
            raise InputError("The request's path and headers name different adapters. Give only one.")
        return body | {"adapter": adapters.pop()} if adapters else body

    def dialect_for(self, request: Request, body: Json) -> type[Dialect]:
        if "prompt" in body:
            return Completions
        if "messages" in body and "inputs" not in body:
            return Chat
        return Tgi if self._is_tgis(request) and not isinstance(body.get("inputs"), list) else Lmi

    def uses_events(self, request: Request) -> bool:
        formatter = self._state.config.output_formatter
        return self._is_tgis(request) or formatter == "sse" or (self._state.config.tgi_compat and formatter == "json")

    def _is_tgis(self, request: Request) -> bool:
        """Of these routes, TGI has only the one without a model in its path."""
        return self._state.stands_in_for_tgi and not request.path_params


def _plain_body(data: bytes, charset: str) -> Json:
    # A browser's fetch labels JSON as plain text.
    with suppress(InputError):
        if (body := parse_body(data)).keys() & {"inputs", "prompt", "messages"}:
            return body
    try:
        return {"inputs": [data.decode(charset)]}
    except (LookupError, ValueError):
        raise InputError(f"The request is not text in {brief(charset)}. Send it as UTF-8.") from None
