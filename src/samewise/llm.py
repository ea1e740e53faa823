"""The public API."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from samewise.checkpoint.given import Given
from samewise.frontend import calls, changes
from samewise.frontend.calls import Bar
from samewise.frontend.planner import Params
from samewise.frontend.service import Service
from samewise.frontend.work import Work
from samewise.outputs import BeamSearchOutput, RequestOutput
from samewise.prompts import Conversation, Prompt, SingletonPrompt
from samewise.settings import BeamSearchParams, SamplingParams

__all__ = ["LLM"]


class LLM(Service):
    """A model, from a hub id or a folder, and the engine that runs it. Any number of threads may share one.

    docs/settings.md lists the `options`, and the `settings` that the methods take.
    """

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: Bar = None,
        **settings: Any,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. Keywords go on top of `sampling_params`, or of the model's file."""
        return calls.complete(self._engine, self._completions(prompts, sampling_params, settings), use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: Bar = None,
        **settings: Any,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or many. By default it runs until EOS or the end of the context.

        For the template it also takes `chat_template`, `chat_template_kwargs`, `tools`, `add_generation_prompt` and
        `continue_final_message`. With `plain_without_template`, a model that has none takes one user message as it is.
        """
        return calls.complete(self._engine, self._chats(messages, sampling_params, settings), use_tqdm)

    def stream(
        self, prompt: Prompt | Conversation, sampling_params: SamplingParams | None = None, **settings: Any
    ) -> Iterator[RequestOutput]:
        """Yields what is new of one prompt's or conversation's output. Closing the iterator stops the work."""
        return self._stream(self._single(prompt, sampling_params, settings))

    def beam_search(
        self, prompts: Prompt | Iterable[Prompt], params: BeamSearchParams, *, use_tqdm: Bar = None
    ) -> list[BeamSearchOutput]:
        """vLLM's form of `generate(num_beams=..., n=...)`, with every beam. The search is transformers'."""
        return calls.complete(self._engine, self._beams(prompts, params), use_tqdm)

    def score(
        self,
        prompts: Prompt | Iterable[Prompt],
        targets: SingletonPrompt | Iterable[SingletonPrompt],
        *,
        use_tqdm: Bar = None,
        **settings: Any,
    ) -> list[RequestOutput]:
        """Outputs that hold the targets, with the logprobs that the model gives them. One prompt may serve all targets.

        A target's text is tokenized by itself, and only for an encoder-decoder with special tokens, as its labels are.
        """
        return calls.complete(self._engine, self._scorings(prompts, targets, settings), use_tqdm)

    def update_weights(self, weights: Given, *, version: int | None = None, abort: bool = False) -> int:
        """Takes all of these weights or none, and returns their version: by default one more than the last.

        They are (name, tensor) pairs under transformers' names, a state dict, or a safetensors file or folder.
        Requests in flight finish on the old weights first, or with `abort` fail.
        """
        return int(calls.make(self._engine, changes.update(weights, version, abort)))

    def sleep(self, level: int = 1, mode: str = "wait") -> None:
        """Level 1 frees the cache, and moves the weights off a GPU. Level 2 discards the weights too.

        Requests in flight finish first, or with the mode "abort" fail.
        """
        calls.make(self._engine, changes.sleep(level, mode))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Requests run again once both "weights" and "kv_cache" are awake, and after level 2 once there are weights."""
        calls.make(self._engine, changes.wake_up(tags))

    def _stream(self, work: Work) -> Iterator[RequestOutput]:
        # As a method, it keeps this LLM alive while the stream is.
        yield from calls.stream(self._engine, work)
