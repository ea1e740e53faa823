"""The public API."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from queue import SimpleQueue
from typing import Any, TypeVar

from samewise.audio.sounds import as_recordings
from samewise.checkpoint.named_weights import NamedWeights
from samewise.decoding.request import Request
from samewise.engine.control import ControlOp, wake_op
from samewise.engine.sequence_group import EngineOutput
from samewise.errors import GenerationError
from samewise.frontend.base_llm import BaseLLM, Loras, Priority
from samewise.frontend.input_processor import GivenParams
from samewise.frontend.results import Converter, Outcome, gather, to_beam_search_output, to_score_output
from samewise.frontend.speech.call import Piece, TranscriptionCall, gather_transcriptions
from samewise.frontend.speech.transcriber import Transcriber
from samewise.frontend.submission import Submission
from samewise.frontend.waiting import next_in, result_of
from samewise.inputs import Audio, Conversation, Prompt, Prompts
from samewise.outputs import BeamSearchOutput, RequestOutput, Transcription
from samewise.settings import BeamSearchParams, SamplingParams

__all__ = ["LLM"]

T = TypeVar("T")
ProgressBar = bool | Callable[..., Any] | None
"""On, off, a stand-in for tqdm, or None for a bar on a terminal once the work proves long."""


class LLM(BaseLLM):
    """A model, from a hub id, a folder or a GGUF file, and the engine that runs it. Threads may share one.

    docs/settings.md lists the `options`, and the `settings` that the methods take. They also take a `priority`,
    where lower is sooner, and a `lora_request`: one for all the prompts, or one for each.
    """

    def generate(
        self,
        prompts: Prompts | None = None,
        sampling_params: GivenParams = None,
        *,
        use_tqdm: ProgressBar = None,
        **settings: Any,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. Keywords go on top of `sampling_params`, or of the model's file.

        As in transformers, the prompts may also come as `input_ids`, with `attention_mask` and `decoder_input_ids`.
        It takes transformers' `logits_processor`, `prefix_allowed_tokens_fn` and `stopping_criteria` too.
        """
        return self._run(self._generate_requests(prompts, sampling_params, settings), use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: GivenParams = None,
        *,
        use_tqdm: ProgressBar = None,
        **settings: Any,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or many. By default it runs until EOS or the end of the context.

        For the template it also takes `chat_template`, `chat_template_kwargs`, `tools`, `documents`,
        `add_generation_prompt` and `continue_final_message`. With `plain_without_template`, a model that has none takes
        one user message as it is. With `tools`, it takes `tool_choice` and `parallel_tool_calls` as OpenAI does.
        """
        return self._run(self._chat_requests(messages, sampling_params, settings), use_tqdm)

    def stream(
        self, prompt: Prompt | Conversation, sampling_params: SamplingParams | None = None, **settings: Any
    ) -> Iterator[RequestOutput]:
        """Yields what is new of one prompt's or conversation's output. Closing the iterator stops the work."""
        return _raising(self._outcomes(self._stream_requests(prompt, sampling_params, settings), streams=True))

    def beam_search(
        self,
        prompts: Prompts,
        params: BeamSearchParams,
        *,
        use_tqdm: ProgressBar = None,
        priority: Priority = None,
        lora_request: Loras = None,
    ) -> list[BeamSearchOutput]:
        """vLLM's form of `generate(num_beams=..., n=...)`, with every beam. The search is transformers'."""
        return self._run(self._beam_requests(prompts, params, priority, lora_request), use_tqdm, to_beam_search_output)

    def score(
        self,
        prompts: Prompts,
        targets: Prompts,
        *,
        use_tqdm: ProgressBar = None,
        **settings: Any,
    ) -> list[RequestOutput]:
        """Outputs that hold the targets, with the logprobs that the model gives them.

        One prompt may serve all targets, and one target all prompts.
        A target's text is tokenized by itself, and only for an encoder-decoder with special tokens, as its labels are.
        """
        return self._run(self._score_requests(prompts, targets, settings), use_tqdm, to_score_output)

    def transcribe(
        self, audio: Audio | Iterable[Audio], *, use_tqdm: ProgressBar = None, **settings: Any
    ) -> list[Transcription]:
        """One transcription for each recording, in order, from a Whisper. All are read and checked before any runs.

        `language`, `task` and `prompt` may be lists, with an entry for each recording.
        """
        transcribers = self._speech.process(as_recordings(audio), settings)
        total, done = sum(each.recording.duration for each in transcribers), [0.0] * len(transcribers)

        def progress(entry: Piece) -> float:
            index, piece = entry
            before = done[index]
            done[index] = transcribers[index].recording.duration if isinstance(piece, Exception) else piece.seconds_done
            return done[index] - before

        with closing(self._pieces(transcribers)) as pieces:
            shown = _with_bar(pieces, use_tqdm, progress, total=total, desc="Transcribing", unit="s", unit_scale=True)
            return gather_transcriptions(shown, len(transcribers))

    def transcribe_stream(self, audio: Audio, **settings: Any) -> Iterator[Transcription]:
        """Yields what each window of one recording adds. Closing the iterator stops the work."""
        return _raising(self._pieces(self._speech.process(self._one_recording(audio), settings)))

    def update_weights(self, weights: NamedWeights, *, version: int | None = None, abort: bool = False) -> int:
        """Takes all of these weights or none, and returns their version: by default one more than the last.

        They are (name, tensor) pairs under transformers' names, a state dict, or a safetensors file or folder.
        Requests in flight finish on the old weights first, or with `abort` fail.
        """
        return int(self._control(self._update_op(weights, version, abort)))

    def sleep(self, level: int = 1, mode: str = "wait") -> None:
        """Level 1 frees the cache, and moves the weights off a GPU. Level 2 discards the weights too.

        Requests in flight finish first, or with the mode "abort" fail.
        """
        self._control(self._sleep_op(level, mode))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Requests run again once both "weights" and "kv_cache" are awake, and after level 2 once there are weights."""
        self._control(wake_op(tags))

    def _run(self, requests: list[Request], bar: ProgressBar, convert: Converter | None = None) -> list[Any]:
        with closing(self._outcomes(requests, streams=False)) as outcomes:
            shown = _with_bar(outcomes, bar, lambda _: 1, total=len(requests), desc="Generating", unit="prompt")
            return gather(requests, dict(shown), convert)

    def _outcomes(self, requests: list[Request], *, streams: bool) -> Generator[tuple[int, Outcome], None, None]:
        """Waits on the calling thread. However the wait ends, Ctrl-C included, the engine drops what is left."""
        inbox: SimpleQueue[tuple[int, EngineOutput]] = SimpleQueue()
        submission = Submission(
            self._engine, requests, lambda index, output: inbox.put((index, output)), streams=streams
        )
        try:
            submission.start()
            while submission.unfinished:
                if inbox.empty():
                    submission.resume()
                index, output = next_in(inbox)
                if outcome := submission.receive(index, output):
                    yield index, outcome
        finally:
            submission.abort()

    def _pieces(self, transcribers: Sequence[Transcriber]) -> Generator[Piece, None, None]:
        inbox: SimpleQueue[tuple[int, EngineOutput]] = SimpleQueue()
        call = TranscriptionCall(self._engine, transcribers, lambda index, output: inbox.put((index, output)))
        try:
            while not call.is_over:
                yield from call.start_another() if call.can_start_another else call.receive(*next_in(inbox))
        finally:
            call.abort()

    def _control(self, op: ControlOp) -> Any:
        try:
            return result_of(self._engine.submit_control(op))
        finally:
            op.future.cancel()  # After Ctrl-C, what has not begun never does.


def _raising(outcomes: Generator[tuple[int, T | GenerationError], None, None]) -> Iterator[T]:
    with closing(outcomes):
        for _, outcome in outcomes:
            if isinstance(outcome, GenerationError):
                raise outcome
            yield outcome


def _with_bar(outcomes: Iterator[T], bar: ProgressBar, progress: Callable[[T], float], **labels: Any) -> Iterator[T]:
    if bar is False or (bar is None and not (sys.stderr and sys.stderr.isatty())):
        yield from outcomes
        return
    from tqdm.auto import tqdm

    delayed: dict[str, Any] = {"delay": 1, "leave": False} if bar is None else {}
    with (bar if callable(bar) else tqdm)(**labels, **delayed) as shown:
        for outcome in outcomes:
            shown.update(progress(outcome))
            yield outcome
