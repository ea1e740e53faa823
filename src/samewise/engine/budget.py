"""How much a step may hold: tokens, and work, which is counted in a decoder token's matmuls and paced by the clock."""

from samewise.backends.runner import StepCosts

UNBOUNDED = 1e18
# With fewer tokens a step mostly waits for the weights, so it would do less and be hardly any shorter.
LEAST_WORK = 32.0
# A lone query uses each key once, and so waits for memory where a prefill computes.
_DECODE_KEY_FACTOR = 5


class Pacer:
    """Learns how much work this machine does in a second."""

    def __init__(self) -> None:
        self._rate = 0.0

    def work_in(self, seconds: float) -> float:
        return max(self._rate * seconds, LEAST_WORK)

    def observe(self, work: float, seconds: float) -> None:
        if work >= LEAST_WORK / 2 and seconds > 0:
            self._rate = (self._rate + work / seconds) / 2 if self._rate else work / seconds


class StepBudget:
    """The tokens are a hard limit. The work and a turn's share are soft: what is begun within them may run over."""

    def __init__(self, costs: StepCosts, tokens: int, work: float) -> None:
        self._costs, self.tokens, self.allowance = costs, tokens, work
        self.work_done = 0.0
        # The turn is over when the work has grown, or the tokens have shrunk, to these.
        self._turn_work, self._turn_tokens = 0.0, tokens
        self._step_work = work

    def exempt(self, work: float) -> None:
        """So much of what has been scheduled does not count against the allowance."""
        self._step_work += work

    def begin_turn(self, num_sharers: int) -> None:
        self._turn_work = self.work_done + (self._step_work - self.work_done) / num_sharers
        self._turn_tokens = self.tokens - self.tokens // num_sharers

    @property
    def is_spent(self) -> bool:
        return self.tokens <= 0 or self.work_done >= self._step_work

    @property
    def turn_is_over(self) -> bool:
        return self.tokens <= self._turn_tokens or self.work_done >= self._turn_work

    def prefill_tokens(self, keys: int, *, with_logits: bool) -> int:
        """How many fit the turn, when the first of them attends to that many keys. At least one."""
        work = self._turn_work - self.work_done
        tokens = min(work / self._prefill_work(keys, with_logits), self.tokens - self._turn_tokens)
        # The later ones attend to the earlier ones too.
        return max(int(min(tokens, work / self._prefill_work(keys + max(tokens, 0) / 2, with_logits))), 1)

    def source_tokens(self, length: int) -> int:
        """How many tokens' worth of encoding a source of that length fit the turn. At least one."""
        return max(int((self._turn_work - self.work_done) / self._source_work(length)), 1)

    def is_long_source(self, length: int) -> bool:
        return length * self._source_work(length) > self.allowance

    def spend_on_decode(self, sequences: int, keys: int) -> None:
        self.tokens -= sequences
        self.work_done += sequences * (1 + self._costs.logits + _DECODE_KEY_FACTOR * self._costs.key * keys)

    def spend_on_prefill(self, tokens: int, keys: int, *, with_logits: bool) -> None:
        self.tokens -= tokens
        self.work_done += tokens * self._prefill_work(keys + tokens / 2, with_logits)

    def spend_on_source(self, tokens: int, length: int) -> None:
        """One token stays, so that the decoder of a whole source starts in this step too."""
        self.tokens = max(self.tokens - tokens, 1)
        self.work_done += tokens * self._source_work(length)

    def _prefill_work(self, keys: float, with_logits: bool) -> float:
        return 1 + self._costs.key * keys + self._costs.logits * with_logits

    def _source_work(self, length: int) -> float:
        return self._costs.source_token + self._costs.source_key * length
