"""Text Generation Inference's schema."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from samewise.errors import InputError, brief
from samewise.outputs import RequestOutput, mean_logprob
from samewise.server.dialect import Ask, Fields, Json
from samewise.server.inputs_dialect import InputsDialect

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

    def read(self, body: Fields) -> Ask:
        inputs, asks_stream = body.need("inputs"), body.flag("stream")
        if not isinstance(inputs, str) or not inputs:
            raise InputError(f"inputs is {brief(inputs)}, but must be a text that is not empty.")
        ask = self.read_parameters(body, [inputs], asks_stream or bool(self.streams))
        settings = ask.settings
        if "stop" in settings:
            settings.setdefault("include_stop_str_in_output", True)
        if "truncate_prompt_tokens" in settings:
            settings.setdefault("truncation_side", "left")
        # The others are part of the reply.
        self._ranks = "best_of" in settings and "n" not in settings and not ask.stream
        if self._ranks:
            settings["n"] = settings["best_of"]
        elif ask.stream and settings.get("n", 1) > 1:
            raise InputError("A stream in TGI's schema holds one sequence. Leave out n, or do not stream.")
        return ask if self.streams is None else ask._replace(stream=self.streams)

    def reply(self, results: Sequence[RequestOutput]) -> Any:
        [result] = results
        outputs = result.outputs
        if self._ranks and outputs[0].score is None:
            outputs = sorted(
                outputs, key=lambda output: -mean_logprob(output.cumulative_logprob or 0, output.token_ids)
            )
        return [self.answer(0, result, outputs)] if self.streams is None else self.answer(0, result, outputs)

    def chunks(self, index: int, piece: RequestOutput, so_far: RequestOutput) -> Iterator[Json]:
        for output, number, chunk in self.token_chunks(index, piece, so_far):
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
