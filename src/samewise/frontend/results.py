"""From the engine's outputs to what each public call returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from samewise.decoding.request import Request
from samewise.engine.sequence_group import EngineOutput, SequenceGroup
from samewise.errors import GenerationError
from samewise.outputs import BeamSearchOutput, BeamSearchSequence, CompletionOutput, RequestOutput

Outcome = RequestOutput | GenerationError
Converter = Callable[[Request, RequestOutput], Any]


def to_request_output(group: SequenceGroup, output: EngineOutput) -> RequestOutput:
    """The engine may still be running the group: its prompt logprobs are final, but its notices only at the end."""
    request, search, source = group.request, group.search, group.request.source_ids
    return RequestOutput(
        request_id=request.id,
        prompt=request.text,
        prompt_token_ids=list(request.prompt_ids if source is None else source),
        outputs=output.deltas,
        finished=output.finished,
        settings=request.params.settings,
        notices=[*request.params.notices, *(search.notices if output.finished else ())],
        prompt_logprobs=search.prompt_logprobs,
        metrics=group.metrics if output.finished else None,
        weights_version=group.weights_version,
        num_cached_tokens=group.num_cached_tokens or 0,
        decoder_prompt_token_ids=None if source is None else list(request.prompt_ids),
        lora_request=request.lora.request if request.lora else None,
    )


def gather(requests: Sequence[Request], outcomes: Mapping[int, Outcome], convert: Converter | None) -> list[Any]:
    """The results in the order of the requests."""
    results: list[Any] = [outcomes[index] for index in range(len(requests))]
    for index, request in enumerate(requests):
        if convert and not isinstance(results[index], GenerationError):
            results[index] = convert(request, results[index])
    return results_or_raise(results, "Prompt")


def results_or_raise(outcomes: list[Any], kind: str) -> list[Any]:
    """If any is a failure, the error carries the others."""
    if not (failures := [(index, each) for index, each in enumerate(outcomes) if isinstance(each, GenerationError)]):
        return outcomes
    index, first = failures[0]
    where = f"{len(failures)} of {len(outcomes)} {kind.lower()}s failed. {kind} {index + 1}: " * (len(outcomes) > 1)
    error = GenerationError(f"{where}{first}")
    error.results = [None if isinstance(each, GenerationError) else each for each in outcomes]
    raise error from first.__cause__


def to_beam_search_output(request: Request, result: RequestOutput) -> BeamSearchOutput:
    prompt_ids, prompt = [], ""
    if request.source_ids is None:
        prompt_ids = request.prompt_ids
        prompt = request.tokenizer.decode(prompt_ids) if request.text is None else request.text
    sequences = []
    for beam in result.outputs:
        total, score = beam.cumulative_logprob or 0.0, beam.score
        if score is None:  # One beam is a greedy search, which has no score of its own.
            score = total / max(len(beam.token_ids), 1) ** request.params.length_penalty
        tokens, text = prompt_ids + beam.token_ids, prompt + beam.text
        sequences.append(
            BeamSearchSequence(tokens, text, total, beam.logprobs or [], beam.finish_reason, beam.stop_reason, score)
        )
    return BeamSearchOutput(sequences, result.settings, result.notices, result.weights_version)


def to_score_output(request: Request, result: RequestOutput) -> RequestOutput:
    """Moves the target from the end of the prompt into the output."""
    start = request.prompt_logprobs_start
    prompt_ids, target = request.prompt_ids[:start], request.prompt_ids[start:]
    logprobs = [entry for entry in result.prompt_logprobs or () if entry is not None]
    total = sum((entry[token].logprob for token, entry in zip(target, logprobs, strict=True)), 0.0)
    stop_checker = request.new_stop_checker()
    stop_checker.push(target)
    output = CompletionOutput(0, stop_checker.take(last=True), target, total, logprobs)
    if request.source_ids is None:
        return replace(result, outputs=[output], prompt_logprobs=None, prompt_token_ids=prompt_ids)
    return replace(result, outputs=[output], prompt_logprobs=None, decoder_prompt_token_ids=prompt_ids)
