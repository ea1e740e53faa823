"""Whether one more draft token pays, and from which proposer, by the acceptance and the costs measured so far.

A draft token is worth the time that a token takes today, times the chance that it and all before it are accepted. It
costs a row in the step, and a pass of the drafting model if one proposes it. Costs are in steps of one row.
"""

from samewise.engine.speculation.step_cost import StepCost

# How quickly an estimate follows its observations.
_RATE = 1 / 32
# An estimate that stops the drafts would never be corrected, so each creeps back to its hopeful prior. At this pace
# the tries of a useless proposer cost about 1% of the time.
_DRIFT = 1 / 2048
# The priors of the acceptance: for each length of a matching n-gram, and for each margin of a model.
_NGRAM_ACCEPTANCE = (0.15, 0.35, 0.5, 0.6, 0.7, 0.8)
_MODEL_ACCEPTANCE = (0.45, 0.55, 0.7, 0.8, 0.9, 0.97)
# Only a step without drafts shows what the first rows cost. One follows so many with drafts: early, and then rarely.
_FIRST_PROBE, _LAST_PROBE = 1, 128
_HOPED_ACCEPTANCE, _HOPED_PASS_COST = 0.8, 0.2


class Estimate:
    """A moving average that starts from a prior."""

    __slots__ = ("_count", "prior", "value")

    def __init__(self, prior: float) -> None:
        self.prior = self.value = prior
        self._count = 4

    def observe(self, value: float) -> None:
        self._count += 1
        self.value += (value - self.value) * max(1 / self._count, _RATE)

    def drift(self) -> None:
        self.value += (self.prior - self.value) * _DRIFT


class DraftPolicy:
    def __init__(self, memory_bound_tokens: int) -> None:
        self.step_cost = StepCost(memory_bound_tokens)
        self.ngram_acceptance = list(map(Estimate, _NGRAM_ACCEPTANCE))
        self.model_acceptance = list(map(Estimate, _MODEL_ACCEPTANCE))
        self.mean_model_acceptance, self.pass_cost = Estimate(_HOPED_ACCEPTANCE), Estimate(_HOPED_PASS_COST)
        # For each step, as multiples of what it would cost and give without drafts.
        self._cost, self._tokens = Estimate(1.0), Estimate(1.0)
        self._sequences, self._worth = 1, 1.0
        self._steps_with_drafts, self._next_probe = 0, _FIRST_PROBE

    def begin_step(self, sequences: int) -> int:
        """Returns the most rows that the step may have."""
        self._sequences = sequences
        # What a token costs today, with the drafts that it has, is what one more accepted token saves.
        self._worth = self._cost.value / self._tokens.value * self.step_cost.of(sequences) / sequences
        self.mean_model_acceptance.drift()
        self.pass_cost.drift()
        if self._steps_with_drafts < self._next_probe:
            return self.step_cost.max_rows
        self._next_probe = min(4 * self._next_probe, _LAST_PROBE)
        return sequences

    def row_gain(self, chance: float, rows: int) -> float:
        """Of verifying a token that has this chance, in a step that has these rows without it."""
        return chance * self._worth - self.step_cost.of_next_row(rows)

    def model_gain(self, chance: float, rows: int, num_sharers: int) -> float:
        """Of letting the model go on for as long as that pays, from a draft that has this chance of standing."""
        total = 0.0
        for row in range(rows, self.step_cost.max_rows, num_sharers):
            chance *= self.mean_model_acceptance.value
            if (gain := self.row_gain(chance, row) - self.pass_cost.value / num_sharers) <= 0:
                break
            total += gain
        return total

    def observe_pass(self, seconds: float) -> None:
        if self.step_cost.seconds:
            self.pass_cost.observe(min(seconds / self.step_cost.seconds, 3 * self.pass_cost.value))

    def observe_step(self, rows: int, passes: int, accepted: int, seconds: float) -> None:
        """`seconds` leaves out the drafting."""
        step_cost = self.step_cost
        step_cost.observe(rows, seconds)
        self._steps_with_drafts = self._steps_with_drafts + 1 if rows > self._sequences else 0
        self._cost.observe((step_cost.of(rows) + passes * self.pass_cost.value) / step_cost.of(self._sequences))
        self._tokens.observe(1 + accepted / self._sequences)
