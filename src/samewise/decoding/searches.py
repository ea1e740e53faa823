"""Which search a request gets, and the engine's side of one that runs on its caller's thread."""

from dataclasses import replace

from samewise.backends.runner import SampleRequests
from samewise.decoding.beam_search import BeamSearch
from samewise.decoding.diverse_beam_search import DiverseBeamSearch
from samewise.decoding.logits import RETURN_LOGITS
from samewise.decoding.request import Request
from samewise.decoding.sampling import ParallelSampling
from samewise.decoding.search import Search, SearchState


def new_search(request: Request) -> Search:
    if request.params.has_beam_groups:
        return DiverseBeamSearch(request)
    return BeamSearch(request) if request.params.num_beams > 1 else ParallelSampling(request)


class ExternalSearch(SearchState):
    """It asks for each sequence's logits, and is told the tokens."""

    def __init__(self, request: Request) -> None:
        super().__init__(replace(request, constraint=None), RETURN_LOGITS)

    def request_next_token(self, samples: SampleRequests, index: int, row: int) -> None:
        samples.add(row, self._sampler_params, [])

    def extend(self, parents: list[int], tokens: list[int]) -> None:
        self.sequences = [self.sequences[parent].fork() for parent in parents]
        for sequence, token in zip(self.sequences, tokens, strict=True):
            sequence.token_ids.append(token)
