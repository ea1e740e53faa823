"""The playground's files."""

from importlib.resources import files

from fastapi import APIRouter, Request, Response

_PAGE_FILES = {
    "/playground": ("index.html", "text/html"),
    "/playground.js": ("page.js", "text/javascript"),
    "/playground.css": ("page.css", "text/css"),
}
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}


def routes() -> APIRouter:
    router = APIRouter()

    async def page(request: Request) -> Response:
        name, media_type = _PAGE_FILES[request.scope["route"].path]
        return Response(
            files("samewise.server").joinpath("playground", name).read_bytes(), 200, _PAGE_HEADERS, media_type
        )

    for path in _PAGE_FILES:
        router.add_api_route(path, page)
    return router
