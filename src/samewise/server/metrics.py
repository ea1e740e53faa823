"""Prometheus metrics, under vLLM's names."""

from itertools import pairwise

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from samewise.engine.engine import Stats
from samewise.engine.speculation.speculator import DraftStats
from samewise.outputs import RequestOutput, Transcription

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_TOKENS = [step * 10**power for power in range(5) for step in (1, 2, 5)]


class Metrics:
    """A prompt's tokens and times are counted when it finishes."""

    def __init__(self, model_name: str) -> None:
        self._registry, self._seen = CollectorRegistry(), dict[Counter, int]()
        self._labels = labels = {"model_name": model_name, "engine": "0"}

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"vllm:{name}", meaning, list(labels), registry=self._registry).labels(**labels)

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"vllm:{name}", meaning, list(labels), registry=self._registry).labels(**labels)

        def histogram(name: str, meaning: str) -> Histogram:
            buckets = _SECONDS if name.endswith("seconds") else _TOKENS
            return Histogram(f"vllm:{name}", meaning, list(labels), registry=self._registry, buckets=buckets).labels(
                **labels
            )

        self._running = gauge("num_requests_running", "Prompts that hold pages.")
        self._waiting = gauge("num_requests_waiting", "Prompts in the queue.")
        self._usage = gauge("kv_cache_usage_perc", "The share of the cache in use, from 0 to 1.")
        self._read = counter("prompt_tokens", "Prompt or source tokens.")
        self._written = counter("generation_tokens", "Generated tokens.")
        self._preemptions = counter("num_preemptions", "Prompts that gave their pages up.")
        self._drafts = (
            counter("spec_decode_num_drafts", "Steps of a sequence that verified draft tokens."),
            counter("spec_decode_num_draft_tokens", "Draft tokens."),
            counter("spec_decode_num_accepted_tokens", "Draft tokens that were accepted."),
        )
        self._queries = counter("prefix_cache_queries", "Tokens looked up in the cache.")
        self._hits = counter("prefix_cache_hits", "Tokens found there.")
        self._endings = Counter(
            "vllm:request_success", "Prompts, by how they ended.", [*labels, "finished_reason"], registry=self._registry
        )
        self._audio = Counter(
            "samewise:audio_seconds", "Sound that was transcribed.", list(labels), registry=self._registry
        ).labels(**labels)
        self._first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._between_tokens = histogram("inter_token_latency_seconds", "From one token to the next.")
        self._whole = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._queue = histogram("request_queue_time_seconds", "From arrival to the first step.")
        self._prefill = histogram("request_prefill_time_seconds", "From the first step to the first token.")
        self._decode = histogram("request_decode_time_seconds", "From the first token to the last.")
        self._inference = histogram("request_inference_time_seconds", "From the first step to the last token.")
        self._read_each = histogram("request_prompt_tokens", "Tokens in a prompt.")
        self._written_each = histogram("request_generation_tokens", "Tokens generated for a prompt.")

    def finish(self, result: RequestOutput) -> None:
        read, written = len(result.prompt_token_ids), sum(len(output.token_ids) for output in result.outputs)
        for counter, amount in (
            (self._read, read),
            (self._queries, read),
            (self._hits, result.num_cached_tokens),
            (self._written, written),
        ):
            counter.inc(amount)
        self._read_each.observe(read)
        self._written_each.observe(written)
        self._endings.labels(**self._labels, finished_reason=result.outputs[0].finish_reason).inc()
        if not (timing := result.metrics):
            return
        arrival, start = timing.arrival_time, timing.first_scheduled_time
        first, last = timing.token_times[0], timing.token_times[-1]
        for histogram, begin, end in (
            *((self._first_token, arrival, first), (self._whole, arrival, last), (self._queue, arrival, start)),
            *((self._prefill, start, first), (self._decode, first, last), (self._inference, start, last)),
            *((self._between_tokens, *pair) for pair in pairwise(timing.token_times)),
        ):
            histogram.observe(end - begin)

    def finish_recording(self, result: Transcription, seconds: float) -> None:
        """A recording counts as one prompt, however many windows it has."""
        written = len(result.token_ids)
        self._audio.inc(result.duration)
        self._written.inc(written)
        self._written_each.observe(written)
        self._whole.observe(seconds)
        self._endings.labels(**self._labels, finished_reason="stop").inc()

    def drop(self, prompts: int, reason: str) -> None:
        if prompts:
            self._endings.labels(**self._labels, finished_reason=reason).inc(prompts)

    def update(self, stats: Stats, drafts: DraftStats) -> None:
        self._running.set(stats.running)
        self._waiting.set(stats.waiting)
        self._usage.set(stats.cache_usage)
        for counter, total in ((self._preemptions, stats.preemptions), *zip(self._drafts, drafts, strict=True)):
            counter.inc(total - self._seen.get(counter, 0))
            self._seen[counter] = total

    def render(self) -> bytes:
        return generate_latest(self._registry)
