"""The playground's routes."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from samewise.errors import brief
from samewise.protocols.dialect import HttpError
from samewise.server.playground_files import MODULE_FILES, PAGE_FILES, page_file


def routes() -> APIRouter:
    router = APIRouter()

    async def show_file(request: Request) -> Response:
        path = request.scope["path"]
        if path == "/playground/":
            return RedirectResponse("../playground")  # Relative, so that a proxy's prefix stays.
        if not (name := (PAGE_FILES | MODULE_FILES).get(path)):
            raise HttpError(404, f"There is no route GET {brief(path)}.")
        return page_file(name)

    for path in (*PAGE_FILES, "/playground/{file:path}"):
        router.add_api_route(path, show_file)
    return router
