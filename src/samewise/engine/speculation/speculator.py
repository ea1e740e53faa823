"""Fills the spare rows of a step with drafts, a token at a time, and learns from what is accepted."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from samewise.backends.runner import Runner
from samewise.decoding.speculation import Draft, NgramIndex, Proposal
from samewise.engine.faults import as_generation_error
from samewise.engine.kv_cache import KVCacheManager
from samewise.engine.sequence_group import SequenceGroup
from samewise.engine.speculation.policy import DraftPolicy, Estimate
from samewise.engine.speculation.proposers import DraftingGroup, DraftModelProposer, ModelProposer, SelfDraftProposer
from samewise.settings.speculative import SpeculativeConfig


class DraftStats(NamedTuple):
    drafts: int = 0
    """How often a sequence had draft tokens in a step."""
    draft_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(slots=True, eq=False)
class _GrowingDraft(DraftingGroup):
    chance: float = 1.0
    """That all of the draft is accepted."""
    has_model: bool = False
    proposed: list[tuple[int, int, Estimate]] = field(default_factory=list)
    """(index in the draft, token, its acceptance). Those that were not worth a row teach as much as the others."""


class Speculator:
    def __init__(self, runner: Runner, kv_cache: KVCacheManager, config: SpeculativeConfig) -> None:
        self._kv_cache, self._most = kv_cache, config.num_speculative_tokens
        self.policy = DraftPolicy(runner.memory_bound_tokens)
        self.model: ModelProposer | None = None
        if runner.draft_model and kv_cache.draft_cache:
            self.model = DraftModelProposer(runner.draft_model, kv_cache.draft_cache)
        elif not config.only_ngrams:
            self.model = SelfDraftProposer(runner, kv_cache)
        self.is_first_answer = True
        """A self-draft waits until it is over, since making one takes time."""
        self.stats = DraftStats()
        self.seconds = 0.0
        """That this step's drafts took."""
        self._indexes: WeakKeyDictionary[SequenceGroup, NgramIndex] = WeakKeyDictionary()
        self._faulty: WeakSet[SequenceGroup] = WeakSet()
        self._attempts: list[_GrowingDraft] = []
        self._rows = self._max_rows = self._passes = 0

    def propose(self, groups: Sequence[SequenceGroup], rows: int, spare_tokens: int) -> dict[SequenceGroup, Draft]:
        """For groups that are decoding, in a step that has `rows` so far. Their pages get room for the drafts."""
        start = time.perf_counter()
        self._rows, self._max_rows, self._passes = rows, min(self.policy.begin_step(rows), rows + spare_tokens), 0
        try:
            self._attempts = self._begin(groups)
            growing = self._attempts
            while growing and self._rows < self._max_rows:
                growing = [each for each in self._extend(growing) if not each.draft.is_full]
        except Exception as cause:
            as_generation_error(cause)  # It is logged, and no request needs its drafts.
            self._attempts, self._rows = [], rows
            self._give_up(groups)
        drafts = {each.group: each.draft for each in self._attempts if each.draft.tokens}
        for group, draft in drafts.items():
            self._kv_cache.allocate_draft(group, len(draft.tokens))
        self.seconds = time.perf_counter() - start
        return drafts

    def finish_step(self, seconds: float) -> None:
        """After every step, with the time that it took apart from the drafting."""
        attempts = self._attempts
        self.drop_step()
        drafts = [each.draft for each in attempts if each.draft.tokens]
        for each in attempts:
            self._score(each)
        accepted = sum(draft.num_accepted for draft in drafts)
        if drafts:
            added = len(drafts), sum(len(draft.tokens) for draft in drafts), accepted
            self.stats = DraftStats(*map(sum, zip(self.stats, added, strict=True)))
        if attempts:
            self.policy.observe_step(self._rows, self._passes, accepted, seconds)

    def forget(self, group: SequenceGroup) -> None:
        """What it knows of a search that has ended."""
        self._indexes.pop(group, None)
        self._kv_cache.free_twin(group)

    def drop_step(self) -> None:
        self._attempts, self.seconds = [], 0.0

    def _begin(self, groups: Sequence[SequenceGroup]) -> list[_GrowingDraft]:
        drafts = {group: draft for group in groups if (draft := group.search.new_draft(self._most))}
        groups = [group for group in drafts if group not in self._faulty]
        waits = self.is_first_answer and isinstance(self.model, SelfDraftProposer)
        pays = groups and self.policy.model_gain(1.0, self._rows, len(groups)) > 0
        with_model = self.model.prepare(groups) if self.model and pays and not waits else []
        return [_GrowingDraft(group, drafts[group], has_model=group in with_model) for group in groups]

    def _extend(self, attempts: list[_GrowingDraft]) -> list[_GrowingDraft]:
        """Adds a token to each draft where one pays, from the proposer that pays more. Returns those that grew."""
        policy, sharers = self.policy, len(attempts)
        grown, for_model = [], list[_GrowingDraft]()
        for each in attempts:
            if self._rows + len(for_model) >= self._max_rows:
                break
            model_gain = policy.model_gain(each.chance, self._rows, sharers) if each.has_model else 0.0
            if (found := self._look_up(each)) is not None:
                acceptance = policy.ngram_acceptance[found.confidence]
                self._note(each, found, acceptance)
                chance = each.chance * acceptance.value
                afterwards = policy.model_gain(chance, self._rows + 1, sharers) if each.has_model else 0.0
                if policy.row_gain(chance, self._rows) + afterwards > model_gain:
                    if self._append(each, found, chance):
                        grown.append(each)
                    continue
            if model_gain > 0:
                for_model.append(each)
        for each, found in zip(for_model, self._run_model(for_model), strict=True):
            if found and each.draft.allows(found.token):
                acceptance = policy.model_acceptance[found.confidence]
                self._note(each, found, acceptance, policy.mean_model_acceptance)
                chance = each.chance * acceptance.value
                if policy.row_gain(chance, self._rows) > 0 and self._append(each, found, chance):
                    grown.append(each)
            else:
                policy.mean_model_acceptance.observe(0)
        return grown

    def _look_up(self, attempt: _GrowingDraft) -> Proposal | None:
        group, draft = attempt.group, attempt.draft
        index = self._indexes.get(group) or self._indexes.setdefault(group, NgramIndex(group.search.request))
        found = index.propose(draft.sequence.token_ids, draft.tokens)
        return found if found and draft.allows(found.token) else None

    def _run_model(self, attempts: list[_GrowingDraft]) -> list[Proposal | None]:
        if not (attempts and self.model):
            return []
        start = time.perf_counter()
        proposals = self.model.propose(attempts)
        self.policy.observe_pass(time.perf_counter() - start)
        self._passes += 1
        return proposals

    def _note(self, attempt: _GrowingDraft, proposal: Proposal, *acceptances: Estimate) -> None:
        attempt.proposed += [(len(attempt.draft.tokens), proposal.token, each) for each in acceptances]

    def _append(self, attempt: _GrowingDraft, proposal: Proposal, chance: float) -> bool:
        """Returns whether the draft goes on."""
        if not attempt.draft.append(proposal.token):
            return False
        attempt.chance = chance
        self._rows += 1
        return True

    def _score(self, attempt: _GrowingDraft) -> None:
        chosen = attempt.draft.chosen()
        for index, token, acceptance in attempt.proposed:
            if index < len(chosen):
                acceptance.observe(chosen[index] == token)

    def _give_up(self, groups: Sequence[SequenceGroup]) -> None:
        """The fault would probably come again, and fill the log."""
        self._faulty.update(groups)
        for group in groups:
            self._kv_cache.free_draft(group)
            self._kv_cache.free_twin(group)
        if self._kv_cache.draft_cache:
            self._kv_cache.draft_cache.reset_prefix_cache()
