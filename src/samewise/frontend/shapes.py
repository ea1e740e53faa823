"""Reshapes outputs for the calls that have forms of their own."""

from dataclasses import replace

from samewise.frontend.job import Job
from samewise.outputs import BeamSearchOutput, BeamSearchSequence, CompletionOutput, RequestOutput


def as_beams(job: Job, result: RequestOutput, length_penalty: float) -> BeamSearchOutput:
    request = job.request
    has_prompt = request.source is None
    before = request.prompt if has_prompt else []
    text = (request.tokenizer.decode(before) if job.text is None else job.text) if has_prompt else ""
    sequences = []
    for beam in result.outputs:
        total = beam.cumulative_logprob or 0.0
        # One beam is a greedy search, which has no score of its own.
        score = total / max(len(beam.token_ids), 1) ** length_penalty if beam.score is None else beam.score
        tokens = before + beam.token_ids
        sequences.append(
            BeamSearchSequence(
                tokens, text + beam.text, total, beam.logprobs or [], beam.finish_reason, beam.stop_reason, score
            )
        )
    return BeamSearchOutput(sequences, result.settings, result.notices, result.weights_version)


def as_scoring(job: Job, result: RequestOutput) -> RequestOutput:
    """Moves the target from the end of the prompt into the output."""
    request, start = job.request, job.request.scores_from
    before, target = request.prompt[:start], request.prompt[start:]
    logprobs = [entry for entry in result.prompt_logprobs or () if entry is not None]
    transcript = request.transcript()
    transcript.push(target)
    total = sum((entry[token].logprob for token, entry in zip(target, logprobs, strict=True)), 0.0)
    scored = replace(
        result, outputs=[CompletionOutput(0, transcript.take(last=True), target, total, logprobs)], prompt_logprobs=None
    )
    return (
        replace(scored, prompt_token_ids=before)
        if request.source is None
        else replace(scored, decoder_prompt_token_ids=before)
    )
