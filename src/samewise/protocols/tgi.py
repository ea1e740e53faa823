"""Text Generation Inference's schema."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from samewise.errors import InputError, brief
from samewise.outputs import RequestOutput, mean_logprob
from samewise.protocols.dialect import Json, ParsedRequest, RequestBody
from samewise.protocols.inputs_dialect import InputsDialect

_ERRORS = {
    400: (422, "validation"),
    422: (424, "generation"),
    500: (500, "incomplete_generation"),
    503: (503, "unhealthy"),
    429: (429, "overloaded"),
}


class Tgi(InputsDialect):
    """The route `/`, which streams if the body says so, and otherwise answers with an array."""

    logprob_keys = ("logprob",)
    overloaded_status = 429
    streams: ClassVar[bool | None] = None

    def read(self, body: RequestBody) -> ParsedRequest:
        inputs, asks_stream = body.need("inputs"), body.flag("stream")
        if not isinstance(inputs, str) or not inputs:
            raise InputError(f"inputs is {brief(inputs)}, but must be a text that is not empty.")
        request = self.read_parameters(body, [inputs], asks_stream or bool(self.streams))
        settings = request.settings
        if "stop" in settings:
            settings.setdefault("include_stop_str_in_output", True)
        if "truncate_prompt_tokens" in settings:
            settings.setdefault("truncation_side", "left")
        # The others are part of the reply.
        self._ranks = "best_of" in settings and "n" not in settings and not request.stream
        if self._ranks:
            settings["n"] = settings["best_of"]
        elif request.stream and settings.get("n", 1) > 1:
            raise InputError("A stream in TGI's schema holds one sequence. Leave out n, or do not stream.")
        return request if self.streams is None else request._replace(stream=self.streams)

    def reply(self, results: Sequence[RequestOutput]) -> Any:
        [result] = results
        outputs = result.outputs
        if self._ranks and outputs[0].score is None:
            outputs = sorted(
                outputs, key=lambda output: -mean_logprob(output.cumulative_logprob or 0, output.token_ids)
            )
        return [self.answer(0, result, outputs)] if self.streams is None else self.answer(0, result, outputs)

    def chunks(self, index: int, delta: RequestOutput, so_far: RequestOutput) -> Iterator[Json]:
        for output, number, chunk in self.token_chunks(index, delta, so_far):
            if output.index == 0:
                yield {"index": number, "generated_text": None, "details": None, **chunk}

    @classmethod
    def error(cls, status: int, message: str) -> tuple[int, Json]:
        status, kind = _ERRORS.get(status, (status, "validation"))
        return status, {"error": message, "error_type": kind}


class TgiGenerate(Tgi):
    streams = False


class TgiStream(Tgi):
    streams = True
