"""The routes that generate nothing."""

import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

import samewise
from samewise.errors import InputError, brief
from samewise.frontend.chat import ChatStyle, tokenize_chat
from samewise.frontend.prompts import check_size, size_limit
from samewise.protocols.dialect import HttpError, RequestBody
from samewise.protocols.openai import read_chat_style
from samewise.server.bodies import json_response, parse_body, read_bytes, weighed_response
from samewise.server.middleware import HEALTH_PATHS
from samewise.server.playground_files import page_file, wants_playground
from samewise.server.state import ServerState
from samewise.settings.kinds import integer, is_text, list_of
from samewise.tokenization.spoken_languages import NAMES


def operations(state: ServerState) -> APIRouter:
    router, info, started, version = APIRouter(), state.llm.model_info, int(time.time()), samewise.__version__

    async def health(request: Request) -> Response:
        if reason := state.fault():
            raise HttpError(503, reason)
        return page_file() if wants_playground(request.scope) else Response()

    for path in (*HEALTH_PATHS, "/"):
        router.add_api_route(path, health, methods=["GET", "HEAD", *(["POST"] if path == "/ping" else [])])

    @router.get("/version")
    async def show_version() -> Response:
        return json_response({"version": version})

    @router.get("/metrics")
    async def show_metrics() -> Response:
        if not state.fault():
            state.metrics.update(state.llm.get_stats(), state.llm.get_draft_stats())
        return Response(state.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    def card(name: str) -> dict[str, Any]:
        standard = {"id": name, "object": "model", "created": started, "owned_by": "samewise", "permission": []}
        base = state.model.names[0]
        lineage = {"root": name, "parent": base} if name in state.model.adapters else {"root": base, "parent": None}
        return {**standard, **lineage, "max_model_len": info.max_model_len}

    @router.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(map(card, [*state.model.names, *state.model.adapters]))})

    @router.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        return json_response(card(state.model.check_name(name)))

    @router.get("/info")
    async def show_info() -> Response:
        config, model = state.config, state.model
        return json_response({
            "model_id": model.names[0], "model_sha": None, "sha": None, "docker_label": None, "router": "samewise",
            "model_pipeline_tag": "text2text-generation" if info.is_encoder_decoder else "text-generation",
            "max_concurrent_requests": config.max_queue, "max_best_of": config.max_n, "max_stop_sequences": 1024,
            "max_input_tokens": info.max_model_len - (not info.is_encoder_decoder), "validation_workers": 1,
            "max_total_tokens": info.max_model_len, "max_client_batch_size": config.max_prompts, "version": version,
            "has_chat_template": info.has_chat_template, **(_speech_info(state) if state.takes_sound else {}),
        })  # fmt: skip

    return router


def _speech_info(state: ServerState) -> dict[str, Any]:
    tokens = state.llm._speech.model.tokens
    # A model for English alone has every language's token too, but says that even an empty opening is English.
    codes = ["en"] if tokens.language_in([]) else tokens.languages
    return {
        "model_pipeline_tag": "automatic-speech-recognition",
        "max_concurrent_requests": min(state.config.max_recordings, state.config.max_queue),
        "max_client_batch_size": 1,
        "max_upload_bytes": state.config.max_upload_bytes,
        "max_audio_seconds": state.config.max_audio_seconds,
        "languages": {code: NAMES.get(code, code) for code in codes},
    }


def tokenizing(state: ServerState) -> APIRouter:
    router, info, tokenizer = APIRouter(), state.llm.model_info, state.llm.get_tokenizer()
    token_ids = list_of(
        integer(0, info.vocab_size - 1), f"a list of ids from 0 to {info.vocab_size - 1}", most=size_limit(state.spec)
    )

    async def respond(request: Request, answer: Callable[[RequestBody], Any]) -> Response:
        data = await read_bytes(request, state.config.max_body_bytes)

        def content() -> Any:
            body = RequestBody(parse_body(data))
            state.model.check_name(body.take("model", str))
            return answer(body)

        return await weighed_response(len(data), content)

    def tokenize(body: RequestBody) -> Any:
        messages, inputs = body.take("messages", list), body.take("inputs", str)
        wants_pieces, notices = body.flag("return_token_strs"), list[str]()
        if messages is not None:
            tokenized = tokenize_chat(state.spec, messages, ChatStyle(**read_chat_style(body)))
            ids = tokenized.token_ids
            notices += tokenized.notices
        elif is_text(text := body.need("prompt") if inputs is None else inputs):
            check_size(state.spec, text)
            ids = tokenizer.encode(text, body.take("add_special_tokens", bool) is not False)
        else:
            raise InputError(f"The prompt is {brief(text)}, but must be a text in valid Unicode.")
        notices += [f"{name} has no effect on this route." for name in body.settings(notices)]
        if inputs is not None:
            return [{"id": token, "text": tokenizer.token_text(token)} for token in ids]
        pieces = list(map(tokenizer.piece, ids)) if wants_pieces else None
        return {
            "count": len(ids),
            "max_model_len": info.max_model_len,
            "tokens": ids,
            "token_strs": pieces,
            "notices": notices,
        }

    def detokenize(body: RequestBody) -> Any:
        return {"prompt": tokenizer.decode(token_ids.parse("tokens", body.need("tokens")))}

    @router.post("/tokenize")
    async def show_tokens(request: Request) -> Response:
        return await respond(request, tokenize)

    @router.post("/detokenize")
    async def show_text(request: Request) -> Response:
        return await respond(request, detokenize)

    @router.get("/tokenizer_info")
    async def show_tokenizer() -> Response:
        return json_response({**tokenizer.special_tokens_map, "chat_template": tokenizer.chat_template})

    return router
