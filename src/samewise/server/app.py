"""The ASGI app: which route speaks which dialect, and the middleware around them."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp

from samewise.async_llm import AsyncLLM
from samewise.errors import SamewiseError, brief, suggestion
from samewise.protocols.dialect import Dialect, HttpError
from samewise.protocols.lmi import Lmi
from samewise.protocols.openai import Chat, Completions
from samewise.protocols.responses import Responses
from samewise.protocols.tgi import Tgi, TgiGenerate, TgiStream
from samewise.protocols.transcriptions import NOTICES_HEADER, SEED_HEADER
from samewise.server.bodies import error_response
from samewise.server.config import ServerConfig
from samewise.server.middleware import RequestMiddleware
from samewise.server.routes import info, playground, weights
from samewise.server.routes.generation import GenerationRoute
from samewise.server.routes.invocations import InvocationRoute
from samewise.server.routes.transcription import TranscriptionRoute
from samewise.server.state import ServerState

_DIALECTS: dict[str, type[Dialect]] = {
    "/v1/completions": Completions,
    "/v1/chat/completions": Chat,
    "/v1/responses": Responses,
    "/": Tgi,
    "/generate": TgiGenerate,
    "/generate_stream": TgiStream,
}
_TRANSLATES = {"/v1/audio/transcriptions": False, "/v1/audio/translations": True}
_POSTED = (*_DIALECTS, *_TRANSLATES)
_LMI_PATHS = ("/invocations", "/predictions/{model:path}", "/models/{model:path}/invoke")


def _advice(path: str) -> str:
    if path in _POSTED:
        return " Use POST."
    if path.startswith(("/v1/responses/", "/v1/conversations")):
        return " samewise stores nothing. Send the whole conversation as input."
    if path == "/v1/messages":
        return " Use /v1/chat/completions."
    if path == "/models" or f"/v1{path}" in _POSTED:
        return " End the client's base URL with /v1."
    return suggestion(path, [*_POSTED, "/invocations"], cutoff=0.85)


def build_app(llm: AsyncLLM, config: ServerConfig) -> ASGIApp:
    state = ServerState(llm, config)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for path, dialect in _DIALECTS.items():
        app.router.routes.append(Route(path, GenerationRoute(state, dialect), methods=["POST"]))
    for path in _LMI_PATHS:
        app.router.routes.append(Route(path, InvocationRoute(state, Lmi), methods=["POST"]))
    for path, translates in _TRANSLATES.items():
        app.router.routes.append(Route(path, TranscriptionRoute(state, translates=translates), methods=["POST"]))
    app.include_router(info.operations(state))
    app.include_router(info.tokenizing(state))
    app.include_router(playground.routes())
    if config.enable_weight_routes:
        app.include_router(weights.routes(state))

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            path = request.scope["path"]
            error = HttpError(error.status_code, f"There is no route {request.method} {brief(path)}.{_advice(path)}")
        return error_response(Completions, state.as_http_error(error))

    app.add_exception_handler(SamewiseError, refuse)
    app.add_exception_handler(HTTPException, refuse)
    guarded = RequestMiddleware(app, config)
    if not config.allowed_origins:
        return guarded
    exposed = ["x-request-id", NOTICES_HEADER, SEED_HEADER]
    return CORSMiddleware(
        guarded, config.allowed_origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed
    )
