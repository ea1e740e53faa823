"""Step plans, written one span or sample request at a time."""

from typing import NamedTuple

from samewise import _native
from samewise.backends.runner import EncodedSource, SampleRequests, StepPlan


class Span(NamedTuple):
    sequence_id: int
    start: int
    tokens: list[int]
    pages: list[int]
    source: EncodedSource | None = None
    lora: None = None
    states: list[int] | None = None


class SampleRequest(NamedTuple):
    row: int
    params: _native.SamplerParams
    output: list[int]
    noise_stream: int = 0
    beam_score: float = 0.0
    mask: bytes = b""
    target: int = -1


def plan_of(copies=(), encoder=(), decoder=(), samples=()):
    plan = StepPlan()
    for source, target in copies:
        plan.copy_from.append(source)
        plan.copy_to.append(target)
    for field, entries in ((plan.encoder, encoder), (plan.decoder, decoder), (plan.samples, samples)):
        for entry in entries:
            field.add(*entry)
    return plan


def sample(device, logits, requests):
    if not isinstance(requests, SampleRequests):
        requests = plan_of(samples=requests).samples
    return _native.sample(device, logits, requests, 0, requests.rows.tolist())
