"""The two sides of the runner's call: from scheduled groups to its plan, and from its results back to the groups."""

import time

from samewise._native import SampleResult
from samewise.backends.runner import Runner, SampleRequests, StepPlan
from samewise.decoding.searches import ExternalSearch
from samewise.engine.faults import as_generation_error
from samewise.engine.scheduler import ScheduledGroup, Scheduler
from samewise.engine.sequence_group import EngineOutput, SequenceGroup


class Stepper:
    """Finishes each step before it plans the next."""

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self._scheduler, self._runner = scheduler, runner
        self.in_flight: object = None
        """A step whose results are yet to come. This class never leaves one."""

    def plan(self) -> tuple[list[ScheduledGroup], StepPlan]:
        scheduled = self._scheduler.schedule()
        return scheduled, fill_plan(scheduled, self._scheduler.kv_cache.take_plan())

    def run(self, scheduled: list[ScheduledGroup], plan: StepPlan) -> None:
        postprocess(self._scheduler, scheduled, self._runner.execute(plan) if scheduled or plan.released else [])


def fill_plan(scheduled: list[ScheduledGroup], plan: StepPlan) -> StepPlan:
    """Adds the groups' tokens to a plan that has the step's page operations, and asks each search what to sample."""
    decoder, samples = plan.decoder, plan.samples
    for each in scheduled:
        group, first_row, first_sample = each.group, len(decoder.tokens.values), len(samples.rows)
        if group.source_encoding:
            plan.source_chunks.append((group.source_encoding, group.num_encoded))
        elif each.encodes_source and group.source and group.request.source:
            plan.encoder.add_source(group.request.source, group.source, group.lora)
        for index, start, tokens in each.spans:
            group.add_span(decoder, index, start, tokens + each.draft.tokens if each.draft else tokens)
        try:
            _request_samples(each, samples, first_row)
        except Exception as cause:
            # Its tokens still run, since another group may be counting on the pages that they fill.
            samples.truncate(first_sample)
            each.fault = cause
        each.num_results = len(samples.rows) - first_sample
    return plan


def _request_samples(scheduled: ScheduledGroup, samples: SampleRequests, row: int) -> None:
    search = scheduled.group.search
    for index, start, tokens in scheduled.spans:
        if search.prompt_logprobs is not None:
            scheduled.num_prompt_results += search.request_prompt_logprobs(samples, start, start + len(tokens), row)
        row += len(tokens)
        if not scheduled.is_partial_prefill:
            search.request_next_token(samples, index, row - 1)
        if scheduled.draft:
            search.request_after_draft(samples, scheduled.draft, row - 1)


def postprocess(scheduler: Scheduler, scheduled: list[ScheduledGroup], results: list[SampleResult]) -> None:
    end = 0
    for each in scheduled:
        start, end = end, end + each.num_results
        try:
            _postprocess_group(scheduler, each, results[start:end])
        except Exception as cause:
            scheduler.fail([each.group], as_generation_error(cause))


def _postprocess_group(scheduler: Scheduler, scheduled: ScheduledGroup, results: list[SampleResult]) -> None:
    if scheduled.fault:
        raise scheduled.fault
    group, search, kv_cache = scheduled.group, scheduled.group.search, scheduler.kv_cache
    if group.source_encoding and group.num_encoded == group.source_length:
        group.source_encoding = None
        kv_cache.cache_source(group)
    draft = scheduled.draft
    drafts_start = len(results) - (len(draft.tokens) if draft else 0)
    if scheduled.num_prompt_results:
        search.add_prompt_logprobs(results[: scheduled.num_prompt_results])
    if not scheduled.is_partial_prefill:
        _append_token(scheduler, group, results[scheduled.num_prompt_results : drafts_start])
    if not draft:
        return
    # The result after a draft token counts only if that token is the one that the sampler has just chosen.
    for token, result in zip(draft.tokens, results[drafts_start:], strict=True):
        if not search.sequences or search.sequences[0].token_ids[-1] != token:
            break
        draft.num_accepted += 1
        kv_cache.mark_computed(group, 0, search.length)
        _append_token(scheduler, group, [result])
    kv_cache.free_draft(group)


def _append_token(scheduler: Scheduler, group: SequenceGroup, results: list[SampleResult]) -> None:
    search = group.search
    group.metrics.token_times.append(time.monotonic())
    if isinstance(search, ExternalSearch):
        scheduler.queues.paused[group] = scheduler.running[group]
        scheduler.outputs.append((group, EngineOutput([], finished=False, logits=results)))
        return
    # It has no pages if the next step, which was planned meanwhile, has preempted it.
    if (parents := search.advance(results)) is not None and group.page_tables:
        scheduler.kv_cache.fork(group, parents)
    if not search.sequences and (later := next(group.later_searches, None)):
        scheduler.start_search(group, later)
    elif not search.sequences:
        scheduler.outputs.append((group, EngineOutput(search.take_deltas(), finished=True)))
        scheduler.queues.remove([group])
        scheduler.speculator.is_first_answer = False
    elif group.streams and (deltas := search.take_deltas()):
        scheduler.outputs.append((group, EngineOutput(deltas, finished=False)))
