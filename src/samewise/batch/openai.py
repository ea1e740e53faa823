"""One line of an OpenAI batch file, read and answered by the dialects that the server uses."""

import json
from dataclasses import replace
from typing import Any

from samewise.batch.tasks import Answer, Task
from samewise.errors import InputError, brief
from samewise.frontend.chat import ChatStyle
from samewise.outputs import RequestOutput
from samewise.protocols.dialect import Dialect, HttpError, RequestBody, ServedModel, encode
from samewise.protocols.openai import Chat, Completions, OpenAI
from samewise.protocols.responses import Responses

_DIALECTS: dict[str, type[Dialect]] = {
    "/v1/completions": Completions,
    "/v1/chat/completions": Chat,
    "/v1/responses": Responses,
}


class Exchange:
    def __init__(self, model: ServedModel, task: Task) -> None:
        line = RequestBody(task.request or {})
        if line.take("custom_id", str) is None:
            raise InputError("It has no custom_id.")
        method, url, body = line.take("method", str) or "POST", line.take("url", str), line.take("body", dict)
        if method != "POST" or url not in _DIALECTS:
            raise HttpError(
                404, f"There is no route {brief(method)} {brief(url)}. Use POST to {' or '.join(_DIALECTS)}."
            )
        # Nobody reads the notices of a whole file.
        self._dialect = _DIALECTS[url](model, RequestBody(body or {}, refuses_misspellings=True), str(task.position))
        self.prompts, self.settings, streams, style = self._dialect.request
        self.adapter = self._dialect.adapter
        if streams:
            raise InputError("A batch file cannot stream. Leave out stream.")
        self.style = None if style is None else ChatStyle(**style)

    def answer(self, results: list[RequestOutput]) -> Answer:
        """Without the time and the cache's hits, which would differ between two runs."""
        reply = self._dialect.reply([replace(result, num_cached_tokens=0) for result in results])
        times = dict.fromkeys(reply.keys() & {"created", "created_at"}, 0)
        return Answer(status=200, response=json.loads(encode(reply | times)))


def output_line(position: int, custom_id: Any, answer: Answer, error: str | None) -> dict[str, Any]:
    status = answer.status or 400
    return {
        "id": f"batch_req_{position}",
        "custom_id": custom_id if isinstance(custom_id, str) else None,
        "response": {"status_code": status, "request_id": f"req_{position}", "body": answer.response},
        "error": error and {"code": OpenAI.error(status, error)[1]["error"]["type"], "message": error},
    }
