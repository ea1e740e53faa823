"""Runs samewise and native PyTorch in each type, and judges both against float32."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from samewise._native import SamplerParams
from samewise.backends.registry import load_runner
from samewise.backends.runner import Source, plan_for_one
from samewise.backends.transformers.runner import TransformersRunner
from samewise.compare import distance, layers
from samewise.compare.baseline import CANDIDATES, Baseline, Question, speed
from samewise.compare.judge import judge
from samewise.compare.results import Case, Cell, Likely
from samewise.compare.tracing import Trace, TracedModel, hooked
from samewise.errors import GenerationError, LoadError
from samewise.frontend.model_spec import ModelSpec
from samewise.llm import LLM
from samewise.outputs import ranked

_TRACED_TOKENS = 32  # Of an output that matches.


def compare_backends(
    baseline: Baseline, backends: Sequence[str], dtypes: Sequence[str], *, traces: bool
) -> Iterator[Cell]:
    for dtype in dtypes:
        is_wide = dtype in ("auto", "float32")
        native = baseline.model if is_wide else baseline.load(dtype)
        native_runs = baseline.runs if is_wide else baseline.run(native)
        for backend in backends:
            # `device` names where PyTorch runs.
            device = None if backend == "cpu" else baseline.options.device or "cpu"
            options = replace(baseline.options, backend=backend, dtype=dtype, device=device)
            cell = Cell(
                baseline.name,
                baseline.spec.backend.name if backend == "auto" else backend,
                dtype,
                notes=[*baseline.notes],
            )
            cell.native_tokens_per_second = speed(native_runs)
            for index, run in enumerate(native_runs):
                case = baseline.case(index)
                case.native, case.native_verdict = baseline.texts(run.outputs), judge(baseline.runs[index], run.outputs)
                case.native_is_finite = not any(scores.isnan().any() for scores in run.scores)
                cell.cases.append(case)
            try:
                with LLM(baseline.name, **vars(options)) as llm:
                    _answer(llm, baseline, cell)
                if baseline.original:
                    cell.original = baseline.original.name
                    cell.distance = distance.measure(baseline, ModelSpec(baseline.name, options))
                if traces:
                    _trace(baseline, cell, ModelSpec(baseline.name, options), None if is_wide else native)
            except LoadError as error:
                cell.error = str(error)
            yield cell
        del native


def _answer(llm: LLM, baseline: Baseline, cell: Cell) -> None:
    """One prompt at a time, as the reference runs."""
    tokens = seconds = 0.0
    for index, case in enumerate(cell.cases):
        try:
            start = time.perf_counter()
            [result] = llm.generate(case.prompt, use_tqdm=False, **baseline.settings)
            seconds += time.perf_counter() - start
        except GenerationError as error:
            case.error = str(error)
            continue
        tokens += sum(len(output.token_ids) for output in result.outputs)
        case.texts = [output.text for output in result.outputs]
        baseline.settle(case, index, result.outputs)
        if case.divergence:
            _add_likeliest(llm, baseline, case)
    cell.tokens_per_second = tokens / seconds if seconds else None


def _add_likeliest(llm: LLM, baseline: Baseline, case: Case) -> None:
    assert case.divergence
    settings = {**baseline.settings, "logprobs": CANDIDATES, "logprobs_mode": "raw_logprobs"}
    output = llm.generate(case.prompt, use_tqdm=False, **settings)[0].outputs[case.verdict.sequence or 0]
    for entries in (output.logprobs or [])[case.verdict.position or 0 :][:1]:
        likeliest = ranked(entries)[:CANDIDATES]
        case.divergence.likeliest.extend(Likely(baseline.spell(token), entries[token].logprob) for token in likeliest)


def _trace(baseline: Baseline, cell: Cell, spec: ModelSpec, native: Any) -> None:
    """Feeds every side the reference's own tokens, on the first prompt that any side gets wrong."""
    wrong = (
        i
        for i, case in enumerate(cell.cases)
        for verdict in (case.verdict, case.native_verdict)
        if verdict and not verdict.passes
    )
    index = next(wrong, 0)
    question, case = baseline.questions[index], cell.cases[index]
    output = baseline.runs[index].outputs[0].token_ids[:-1][: max(case.verdict.position or 0, _TRACED_TOKENS)]

    def trace_of(model: Any) -> Trace:
        with hooked(model, trace := Trace()):
            baseline.logits(model, question, output)
        return trace

    expected, dtype = trace_of(baseline.model), "float32" if cell.dtype in (None, "auto") else str(cell.dtype)
    cell.traced_prompt = question.prompt
    cell.traces.append(layers.inspect(cell.engine, _our_trace(spec, question, output), expected, dtype))
    if native is not None:
        cell.traces.append(layers.inspect("native PyTorch", trace_of(native), expected, dtype))


def _our_trace(spec: ModelSpec, question: Question, output: list[int]) -> Trace:
    trace, history = Trace(), question.history + output
    runner = load_runner(
        spec.backend, spec.checkpoint, spec.family and TracedModel(spec.family, trace), spec.dims, spec.options
    )
    trace.clear()
    plan, _ = plan_for_one(runner.layout, history, Source(question.token_ids) if spec.dims.has_encoder else None)
    for row in range(len(question.history) - 1, len(history)):
        plan.samples.add(row, SamplerParams(), [])
    if isinstance(runner, TransformersRunner):
        with hooked(runner.model, trace):
            runner.execute(plan)
    else:
        runner.execute(plan)
    return trace
