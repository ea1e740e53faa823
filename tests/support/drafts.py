"""Drafts that do not depend on the clock."""

from samewise.backends.cpu import self_draft
from samewise.decoding.speculation import Proposal
from samewise.engine.speculation import proposers, speculator
from samewise.engine.speculation.policy import DraftPolicy


def draft_at_random(monkeypatch, rng, *, ngrams=True):
    """Any model gets a self-draft at once, and most draft tokens are taken to pay. A fault in drafting is raised."""
    monkeypatch.setattr(self_draft, "LEAST_BYTES", 0)
    monkeypatch.setattr(self_draft, "STEPS_TO_WAIT", 0)
    for gain in ("row_gain", "model_gain"):
        monkeypatch.setattr(DraftPolicy, gain, lambda *_: rng.uniform(-1, 4))
    monkeypatch.setattr(speculator.Speculator, "_give_up", _raise_again)
    if not ngrams:
        monkeypatch.setattr(speculator.Speculator, "_look_up", lambda *_: None)


def spoil_proposals(monkeypatch):
    """A model that drafts for itself then proposes its second choice, which is never right."""

    def second(result):
        return Proposal(result.candidates[1].token, 5) if len(result.candidates) > 1 else None

    monkeypatch.setattr(proposers, "_as_proposal", second)


def _raise_again(*_):
    raise
