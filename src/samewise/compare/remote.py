"""Judges an OpenAI-compatible server against the reference."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from samewise.compare.baseline import CANDIDATES, Baseline, speed
from samewise.compare.reference import Output
from samewise.compare.results import Cell, Likely
from samewise.errors import InputError, SamewiseError, brief, first_line

_TIMEOUT_SECONDS = 600
_MAX_REPLY_BYTES = 64 << 20
_BARE_REPEATS, _BARE_PROMPTS, _COPIES, _CLIENTS = 6, 4, 6, 32


class ServerError(SamewiseError):
    """`status` is None when there was no proper reply."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Reply(NamedTuple):
    text: str
    token_ids: list[int] | None
    likeliest: list[list[Likely]]


class RemoteServer:
    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
        except ValueError:
            is_valid = False
        if not is_valid or not (url + (api_key or "")).isprintable() or not (url + (api_key or "")).isascii():
            raise InputError(
                "--against takes a URL such as http://localhost:8000, and a key goes in --api-key, both in ASCII."
            )
        self.url, self._key = url.rstrip("/").removesuffix("/completions").removesuffix("/v1"), api_key

    def model_name(self, wanted: str) -> str:
        """What the server calls the model."""
        try:
            served = [str(entry["id"]) for entry in self._call("models", None)["data"]]
        except (TypeError, KeyError):
            return wanted
        except ServerError as error:
            if error.status in (404, 405):
                return wanted
            raise
        if wanted in served or len(served) <= 1:
            return served[0] if len(served) == 1 else wanted
        raise ServerError(f"{self.url} serves {brief(served)}. Say which is {wanted}, with --served-model-name.")

    def complete(self, body: dict[str, Any]) -> list[Reply]:
        reply = self._call("completions", body)
        try:
            return [_read_choice(choice) for choice in reply["choices"] or [None]]
        except (TypeError, KeyError, ValueError, AttributeError) as error:
            raise ServerError(
                f"{self.url} sent {brief(reply)}, which is not an OpenAI completion. Check the URL."
            ) from error

    def _call(self, route: str, body: dict[str, Any] | None) -> Any:
        url = f"{self.url}/v1/{route}"
        request = Request(
            url, None if body is None else json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                return json.loads(response.read(_MAX_REPLY_BYTES))
        except HTTPError as error:
            fix = (
                "Give its key with --api-key."
                if error.code in (401, 403)
                else "Check the URL, the model and the settings."
            )
            detail = brief(error.read(2000).decode(errors="replace"))
            raise ServerError(f"{url} answered {error.code} ({detail}). {fix}", error.code) from error
        except (OSError, HTTPException) as error:
            raise ServerError(f"Cannot reach {url} ({first_line(error)}). Check that the server is up.") from error
        except (ValueError, RecursionError) as error:
            raise ServerError(f"{url} did not answer in JSON. Check the URL.") from error


def _read_choice(choice: Any) -> Reply:
    if not isinstance(choice["text"], str):
        raise TypeError
    ids, tops = choice.get("token_ids"), (choice.get("logprobs") or {}).get("top_logprobs") or []
    likeliest = [
        sorted((Likely(text, float(value)) for text, value in (top or {}).items()), key=lambda each: -each.logprob)
        for top in tops
    ]
    return Reply(choice["text"], None if ids is None else list(map(int, ids)), likeliest)


def compare_server(baseline: Baseline, server: RemoteServer, served_name: str | None) -> Cell:
    cell = Cell(baseline.name, server.url, None, notes=[*baseline.notes])
    name = served_name or server.model_name(baseline.name)
    exports = [question.explanation.request_for("openai") for question in baseline.questions]
    bare = [{"model": name, "prompt": question.text} for question in baseline.questions]
    bodies = [body | export.request for body, export in zip(bare, exports, strict=True)]
    if lost := exports[0].inexpressible:
        cell.notes.append(f"OpenAI's API has no field for these, so only the reference was told: {', '.join(lost)}.")
    extras = _accepted_extras(server, bodies[0])
    cell.native_tokens_per_second = speed(baseline.runs)

    start = time.perf_counter()
    alone = [server.complete(body | extras) for body in bodies]
    seconds, tokens = time.perf_counter() - start, 0
    for index, replies in enumerate(alone):
        cell.cases.append(case := baseline.case(index))
        case.texts = [reply.text for reply in replies]
        outputs = [Output(_token_ids(baseline, index, sequence, reply), None) for sequence, reply in enumerate(replies)]
        tokens += sum(len(output.token_ids) for output in outputs)
        baseline.settle(case, index, outputs)
        if case.divergence:
            for top in replies[case.verdict.sequence or 0].likeliest[case.verdict.position or 0 :][:1]:
                case.divergence.likeliest.extend(top[:CANDIDATES])
    cell.tokens_per_second = tokens / seconds
    if alone[0][0].token_ids is None:
        cell.notes.append("The server gives no token ids, so its texts were compared, and tokenized where they differ.")

    with ThreadPoolExecutor(_CLIENTS) as clients:
        crowded = list(clients.map(lambda body: server.complete(body | extras), bodies * _COPIES))
    pairs = list(zip(crowded, alone * _COPIES, strict=True))
    cell.changed_under_concurrency = sum([reply[:2] for reply in a] != [reply[:2] for reply in b] for a, b in pairs)
    if not cell.changed_under_concurrency and any(a != b for a, b in pairs):
        cell.notes.append("Its logprobs change under concurrency, so its tokens can too, at a near-tie.")
    cell.bare_requests = _bare_behaviour(server, bare, [replies[0].text for replies in alone])
    return cell


def _accepted_extras(server: RemoteServer, body: dict[str, Any]) -> dict[str, Any]:
    """vLLM's field for ids, and logprobs, if the server takes them."""
    for extras in ({"return_token_ids": True, "logprobs": CANDIDATES}, {"logprobs": CANDIDATES}):
        try:
            server.complete(body | extras)
            return dict(extras)
        except ServerError as error:
            if error.status not in (400, 422):
                raise
    return {}


def _token_ids(baseline: Baseline, index: int, sequence: int, reply: Reply) -> list[int]:
    if reply.token_ids is not None:
        if not all(0 <= token < baseline.spec.dims.vocab_size for token in reply.token_ids):
            raise ServerError(
                f"The server gives ids that {baseline.name} does not have. Check that it runs that model."
            )
        return reply.token_ids
    outputs = baseline.runs[index].outputs
    expected = outputs[min(sequence, len(outputs) - 1)]
    if baseline.reads_as(baseline.questions[index], expected, reply.text):
        return expected.token_ids
    return baseline.spec.tokenizer.encode(reply.text.encode(errors="replace").decode(), add_special_tokens=False)


def _bare_behaviour(server: RemoteServer, bodies: list[dict[str, Any]], greedy: list[str]) -> str:
    drawn = [{server.complete(body)[0].text for _ in range(_BARE_REPEATS)} for body in bodies[:_BARE_PROMPTS]]
    if any(len(texts) > 1 for texts in drawn):
        return "sampled"
    # The two lengths differ, and either cut may split a character.
    pairs = ((texts.pop().rstrip("\ufffd"), text.rstrip("\ufffd")) for texts, text in zip(drawn, greedy, strict=False))
    return "greedy" if all(a.startswith(b) or b.startswith(a) for a, b in pairs) else "repeatable, but not greedy"
