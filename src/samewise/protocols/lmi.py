"""DJL Serving's LMI schema, as documented."""

from collections.abc import Iterator, Sequence
from typing import Any

from samewise.errors import InputError, brief
from samewise.outputs import CompletionOutput, RequestOutput
from samewise.protocols.dialect import Json, ParsedRequest, RequestBody
from samewise.protocols.inputs_dialect import InputsDialect


class Lmi(InputsDialect):
    # Its documentation has the first, and its default handler the second.
    logprob_keys = ("log_prob", "logprob")
    gives_all_beams = True

    def read(self, body: RequestBody) -> ParsedRequest:
        inputs = body.need("inputs")
        prompts = inputs if isinstance(inputs, list) else [inputs]
        if not prompts or not all(isinstance(prompt, str) for prompt in prompts):
            raise InputError(f"inputs is {brief(inputs)}, but must be a text or a list of texts.")
        self._is_array = isinstance(inputs, list) or self.model.tgi_compat
        return self.read_parameters(body, prompts, details_by_default=self.model.tgi_compat)

    def decide_stream(self, *asked: bool | None) -> bool:
        return any(asked) or (self.model.output_formatter != "json" and False not in asked)

    def reply(self, results: Sequence[RequestOutput]) -> Any:
        answers = [self.answer(index, result) for index, result in enumerate(results)]
        return answers if self._is_array else answers[0]

    def chunks(self, index: int, delta: RequestOutput, so_far: RequestOutput) -> Iterator[Json]:
        n = self.settings_of(delta).n
        for output, _, chunk in self.token_chunks(index, delta, so_far):
            yield chunk if n == len(self.request.prompts) == 1 else {"sequence": index * n + output.index, **chunk}

    def summary(self, index: int, result: RequestOutput, output: CompletionOutput) -> Json:
        return {**super().summary(index, result, output), "inputs": self.request.prompts[index]}

    @classmethod
    def error(cls, status: int, message: str) -> tuple[int, Json]:
        status = 424 if status in (400, 422) else status
        return status, {"error": message, "message": message, "code": status}

    def late_error(self, status: int, message: str) -> Json:
        token = {"id": -1, "text": "", **dict.fromkeys(self.logprob_keys, -1), "special_token": True}
        return {
            "token": token,
            "generated_text": "",
            "details": {"finish_reason": "error"},
            **super().late_error(status, message),
        }
