"""The routes that change the engine. Their names and parameters are vLLM's, where it has them."""

import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fastapi import APIRouter, Request, Response

from samewise.engine.control import ARGUMENTS
from samewise.errors import InputError, LoadError, brief, first_line
from samewise.protocols.dialect import HttpError
from samewise.server.bodies import json_response, read_parts
from samewise.server.state import ServerState


def _parameters(request: Request, *names: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, text in request.query_params.multi_items():
        if name not in names:
            raise InputError(f"This route has no parameter {brief(name)}. It takes {', '.join(names) or 'none'}.")
        if name == "tags":
            values.setdefault(name, []).append(text)
        else:
            values[name] = ARGUMENTS[name].parse(name, ARGUMENTS[name].from_text(text.lower()))
    return values


def routes(state: ServerState) -> APIRouter:
    router, llm = APIRouter(), state.llm

    def status() -> Response:
        return json_response({"is_sleeping": llm.is_sleeping(), "weights_version": llm.weights_version})

    @router.post("/update_weights")
    async def update_weights(request: Request) -> Response:
        parameters = _parameters(request, "version", "abort")
        try:
            with TemporaryDirectory(prefix="samewise-") as folder, Path(folder, "model.safetensors").open("wb") as file:
                async for part in read_parts(request, state.config.max_update_bytes, fix="Raise --max-update-bytes."):
                    await asyncio.to_thread(file.write, part)
                file.flush()
                version = await llm.update_weights(folder, **parameters)
        except LoadError as error:
            raise InputError(f"The body is not a safetensors file ({first_line(error.__cause__ or error)}).") from error
        except OSError as error:
            raise HttpError(507, f"Cannot store the update: {error.strerror}. Set the server's TMPDIR.") from error
        return json_response({"is_sleeping": llm.is_sleeping(), "weights_version": version})

    @router.post("/sleep")
    async def sleep(request: Request) -> Response:
        await llm.sleep(**_parameters(request, "level", "mode"))
        return status()

    @router.post("/wake_up")
    async def wake_up(request: Request) -> Response:
        await llm.wake_up(**_parameters(request, "tags"))
        return status()

    @router.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return status()

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        return json_response({"success": llm.reset_prefix_cache()})

    return router
