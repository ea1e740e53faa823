from abc import ABC, abstractmethod
from collections.abc import Sequence

from samewise.decoding.hypothesis import Hypothesis, Logprobs, logprobs_of
from samewise.decoding.request import Request
from samewise.errors import GenerationError
from samewise.outputs import CompletionOutput
from samewise.plan import Choice, Failure, Pick


class Search(ABC):
    """One request's progress. It starts with one live row, and all its rows have the same length.

    Nothing here depends on the cache, so a preemption loses nothing.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.live = [Hypothesis(request)]
        self.notices: list[str] = []
        self.prompt_logprobs: list[Logprobs | None] | None = None
        if request["prompt_logprobs"] is not None:
            self.prompt_logprobs, self._prompt_rules = [None] * request.scores_from, request.prompt_rules()

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are still needed. What comes before may come from a cache."""
        last = len(self.request.prompt) + len(self.live[0].tokens) - 1
        is_scoring = self.prompt_logprobs is not None and len(self.prompt_logprobs) < len(self.request.prompt)
        return len(self.prompt_logprobs or ()) - 1 if is_scoring else last

    def prompt_picks(self, start: int, end: int, offset: int) -> list[Pick]:
        """To score the prompt from the positions `start` to `end`, which begin at `offset` in the step."""
        assert self.prompt_logprobs is not None
        prompt = self.request.prompt
        positions = range(max(start, len(self.prompt_logprobs) - 1), min(end, len(prompt) - 1))
        return [Pick(offset + i - start, self._prompt_rules, [], target=prompt[i + 1]) for i in positions]

    def take_prompt_choices(self, choices: Sequence[Choice]) -> None:
        assert self.prompt_logprobs is not None
        tokenizer = self.request.tokenizer if self.request["detokenize"] else None
        for choice in choices:
            if choice.failure is not Failure.none:
                raise self.failure(choice, self.live[0])
            self.prompt_logprobs.append(logprobs_of(choice.chosen[0], choice, tokenizer))

    def failure(self, choice: Choice, hypothesis: Hypothesis) -> GenerationError:
        where = f"After {len(hypothesis.tokens)} new tokens"
        if choice.failure is Failure.not_finite:
            return GenerationError(
                f"{where} the model's logits are not finite. "
                "Try dtype float32; `samewise compare --trace` finds the layer."
            )
        reason = (
            hypothesis.dead_end() or "the settings mask every token. Loosen the bans, the minimum or the constraint."
        )
        return GenerationError(f"{where} {reason}")

    @abstractmethod
    def picks(self, row: int, position: int) -> list[Pick]:
        """For the row's next token. Its last token is at `position` in the step."""

    def draft(self, most: int, position: int) -> tuple[list[int], list[Pick]]:
        """Guesses at the only row's next tokens, to run from `position` in the step, and a pick after each."""
        return [], []

    def has_chosen(self, guess: int) -> bool:
        """Whether the last token is this guess. If so, the choice that follows the guess may advance the search."""
        return False

    @abstractmethod
    def advance(self, choices: Sequence[Choice]) -> list[int] | None:
        """Takes the choices for all rows' picks. Returns each live row's parent, or None if the rows stay as they are.

        The search is over when no row is live.
        """

    @abstractmethod
    def drain(self) -> list[CompletionOutput]:
        """What has been settled since the last call."""

    def note_ending(self, hypothesis: Hypothesis) -> None:
        request, notice = self.request, None
        if isinstance(hypothesis.stop_reason, str) and len(hypothesis.tokens) <= request["min_tokens"]:
            notice = (
                "A stop string ended the text before min_tokens: "
                "as in transformers, a minimum masks only EOS and stop_token_ids."
            )
        elif request.grammar and hypothesis.finish_reason == "length":
            notice = "The length limit ended the text, so it may not match structured_outputs. Raise max_tokens."
        elif request.grammar and hypothesis.stop_reason is not None:
            notice = "A stop string or token ended the text, so it may not match structured_outputs."
        if notice and notice not in self.notices:
            self.notices.append(notice)
