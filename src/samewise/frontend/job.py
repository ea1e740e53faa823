from dataclasses import dataclass

from samewise.decoding import Request
from samewise.engine import Group, Progress
from samewise.outputs import RequestOutput


@dataclass(frozen=True)
class Job:
    """A request that has passed every check, with what its outputs say about it."""

    id: str
    text: str | None
    request: Request
    notices: list[str]

    def output(self, group: Group, progress: Progress) -> RequestOutput:
        """The search's prompt logprobs are settled, but its notices only at the end."""
        request, search = self.request, group.search
        return RequestOutput(
            request_id=self.id,
            prompt=self.text,
            prompt_token_ids=list(request.prompt if request.source is None else request.source),
            outputs=progress.pieces,
            finished=progress.finished,
            settings=request.settings,
            notices=[*self.notices, *(search.notices if progress.finished else ())],
            prompt_logprobs=search.prompt_logprobs,
            metrics=group.metrics if progress.finished else None,
            weights_version=group.weights_version,
            num_cached_tokens=group.cached_tokens or 0,
            decoder_prompt_token_ids=None if request.source is None else list(request.prompt),
        )
