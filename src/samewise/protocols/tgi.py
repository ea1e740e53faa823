"""Text Generation Inference's schema."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from samewise.errors import InputError, brief
from samewise.outputs import RequestOutput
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
        inputs = body.need("inputs")
        if not isinstance(inputs, str) or not inputs:
            raise InputError(f"inputs is {brief(inputs)}, but must be a text that is not empty.")
        request = self.read_parameters(body, [inputs], details_by_default=False)
        if "stop" in request.settings:
            request.settings.setdefault("include_stop_str_in_output", True)
        if request.stream and request.settings.get("n", 1) > 1:
            raise InputError("A stream in TGI's schema holds one sequence. Leave out n, or do not stream.")
        return request

    def decide_stream(self, *asked: bool | None) -> bool:
        if self.streams is not None and (not self.streams) in asked:
            self.notices.append("stream has no effect on this route: /generate_stream streams, and /generate does not.")
        return any(asked) if self.streams is None else self.streams

    def reply(self, results: Sequence[RequestOutput]) -> Any:
        answer = self.answer(0, *results)
        if self.streams is not None:
            return answer
        # InferenceClient's summarization and translation send the same request as its text_generation.
        aliases = ("summary_text", "translation_text") if self.model.is_encoder_decoder else ()
        return [answer | dict.fromkeys(aliases, answer["generated_text"])]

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
