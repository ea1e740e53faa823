"""Reads a form with one file, within the limits. Nothing is written to the disk."""

import logging
import math
from collections import deque
from typing import NamedTuple

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, FormParser, parse_options_header
from starlette.requests import Request

from samewise.errors import InputError, brief, first_line
from samewise.frontend.lanes import run_in_lane
from samewise.protocols.dialect import HttpError
from samewise.server.admission import Admission, UploadTicket
from samewise.server.bodies import read_parts
from samewise.server.config import ServerConfig

MAX_FIELDS = 4096
MAX_FIELD_BYTES = 1 << 20
"""Of all the fields but the file, together."""
_SLOWEST_BYTES_PER_SECOND = 1 << 16  # A recording may come from a phone.
_HOW = "With curl, write -F file=@talk.mp3"

# It would log each malformed form, whose client is told anyway.
logging.getLogger("python_multipart").setLevel(logging.CRITICAL)


class Upload(NamedTuple):
    file_name: str
    content: bytes
    fields: list[tuple[str, str]]


async def read_upload(request: Request, config: ServerConfig, admission: Admission, ticket: UploadTicket) -> Upload:
    media_type, options = parse_options_header(request.headers.get("content-type"))
    if media_type != b"multipart/form-data" or not options.get(b"boundary"):
        raise InputError(f"The request must be multipart/form-data with a boundary, and hold a file. {_HOW}")
    parts, fix = deque[bytes](), "Compress or split the recording, or raise the server's --max-upload-bytes."
    async for part in read_parts(request, config.max_upload_bytes, fix=fix, slowest=_SLOWEST_BYTES_PER_SECOND):
        admission.add_upload_bytes(ticket, len(part))
        parts.append(part)
    return await run_in_lane(ticket.size, lambda: _FormReader().read(options[b"boundary"], parts))


class _FormReader:
    def __init__(self) -> None:
        self._fields: list[tuple[str, str]] = []
        self._field_bytes = 0
        self._upload: Upload | None = None
        self._is_whole = False

    def read(self, boundary: bytes, parts: deque[bytes]) -> Upload:
        """It uses the parts up, so that the file is not held twice."""
        config = {"MAX_MEMORY_FILE_SIZE": math.inf, "UPLOAD_ERROR_ON_BAD_CTE": True}
        try:
            parser = FormParser(
                "multipart/form-data", self._on_field, self._on_file, self._on_end, boundary, None, config
            )
            while parts:
                parser.write(parts.popleft())
            parser.finalize()
        except FormParserError as error:
            raise InputError(f"The request is not a valid form ({first_line(error)}). {_HOW}") from error
        if not self._is_whole:
            raise InputError("The form is cut off before its last boundary. Send it again.")
        if not self._upload:
            raise InputError(f"The request has no file. {_HOW}")
        return self._upload

    def _on_field(self, field: Field) -> None:
        name, value = _name(field.field_name), field.value or b""
        if name == "file":
            raise InputError(f"The field file is a text, but must be an upload, with a file name. {_HOW}")
        self._field_bytes += len(name) + len(value)
        if self._field_bytes > MAX_FIELD_BYTES or len(self._fields) == MAX_FIELDS:
            limit = f"{MAX_FIELDS} fields or {MAX_FIELD_BYTES} bytes"
            raise HttpError(413, f"Besides its file, the form passes the limit of {limit}. Send fewer settings.")
        try:
            self._fields.append((name, value.decode()))
        except UnicodeError:
            raise InputError(f"The field {brief(name)} is not text in UTF-8. Send it as that.") from None

    def _on_file(self, file: File) -> None:
        if (name := _name(file.field_name)) != "file":
            raise InputError(f"The field {brief(name)} is an upload, but only file may be one. {_HOW}")
        if self._upload:
            raise InputError("The request has more than one file. Send a request for each.")
        with file.file_object as content:
            content.seek(0)
            self._upload = Upload(_name(file.file_name), content.read(), self._fields)

    def _on_end(self) -> None:
        self._is_whole = True


def _name(spelt: bytes | None) -> str:
    return (spelt or b"").decode(errors="replace")
