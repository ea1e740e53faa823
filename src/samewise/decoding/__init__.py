"""From settings to the selector's rules, and from its choices to outputs. Knows no scheduler."""

from samewise.decoding.beams import BeamSearch
from samewise.decoding.request import Request
from samewise.decoding.samples import SampleSearch
from samewise.decoding.search import Search

__all__ = ["Request", "Search", "start_search"]


def start_search(request: Request) -> Search:
    return BeamSearch(request) if request["num_beams"] > 1 else SampleSearch(request)
