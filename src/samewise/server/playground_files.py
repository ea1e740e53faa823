"""The playground's files. They hold nothing secret, so they need no key: the page asks for it."""

from importlib.resources import files
from pathlib import PurePath

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

_MODULES = ("api", "dom", "json", "page", "reply", "request", "speech", "tokens")
PAGE_FILES = {"/playground": "index.html", "/playground.js": "entry.js", "/playground.css": "page.css"}
MODULE_FILES = {f"/playground/{name}.js": f"{name}.js" for name in _MODULES}
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
    ),
    "Cache-Control": "no-cache",
}


def wants_playground(scope: Scope) -> bool:
    """Whether a request is for the page or one of its files. At /, only a browser asks for HTML."""
    if scope["method"] != "GET":
        return False
    if scope["path"] == "/":
        return "text/html" in Headers(scope=scope).get("accept", "")
    return scope["path"] in (*PAGE_FILES, *MODULE_FILES, "/playground/")


def page_file(name: str = "index.html") -> Response:
    content = files("samewise.server").joinpath("playground", name).read_bytes()
    return Response(content, 200, _HEADERS, _MEDIA_TYPES[PurePath(name).suffix])
