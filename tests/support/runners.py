"""Runners of a few lines, whose logits are a hash of all that a sequence can see in its cache."""

import zlib

import numpy as np

from samewise import _native
from samewise._native import PAGE_TOKENS
from samewise.backends.runner import StepCosts
from samewise.engine.sequence_group import SequenceGroup
from samewise.frontend.input_processor import InputProcessor
from samewise.settings.options import EngineConfig
from tests.support.plans import sample

SHORTEST = 1e-9
"""As max_step_seconds, it makes each step's allowance the least there is, whatever the clock says."""
DEVICE = _native.Device("portable", 1)


def choose(contexts, requests):
    rows = [np.random.default_rng(zlib.crc32(repr(context).encode())).normal(0, 3, 32) for context in contexts]
    return sample(DEVICE, np.array(rows, np.float32).reshape(-1, 32), requests)


class SlowEncoding:
    """Its pages hold junk until the end."""

    def __init__(self, slots, tokens, pages):
        self.slots, self.tokens, self.pages = slots, tokens, pages

    def advance(self, end):
        for position, token in enumerate(self.tokens):
            self.slots[self.pages[position // PAGE_TOKENS], position % PAGE_TOKENS] = (
                token if end == len(self.tokens) else -2
            )


class PagedRunner:
    costs = StepCosts()
    paged = True
    self_draft = draft_model = None
    memory_bound_tokens = 8

    def __init__(self, pages, max_idle_pages=5):
        self.num_pages, self.max_idle_pages = pages, max_idle_pages
        self.slots, self.steps = np.full((pages, PAGE_TOKENS), -1), []

    def begin_source(self, tokens, pages, lora):
        return SlowEncoding(self.slots, tokens, pages)

    def read(self, pages, length):
        return self.slots[pages].ravel()[:length].tolist()

    def execute(self, plan):
        decoder, contexts = plan.decoder, []
        self.steps.append(len(decoder.tokens.values))
        for source, target in zip(plan.copy_from, plan.copy_to, strict=True):
            self.slots[target] = self.slots[source]
        for spans in (plan.encoder, decoder):
            for i, start in enumerate(spans.starts):
                for position, token in enumerate(spans.tokens[i], start):
                    self.slots[spans.pages[i][position // PAGE_TOKENS], position % PAGE_TOKENS] = token
        for i, start in enumerate(decoder.starts):
            source = self.read(decoder.source_pages[i], decoder.source_lengths[i]) if decoder.source_ids else None
            contexts += [(source, self.read(decoder.pages[i], start + n + 1)) for n in range(len(decoder.tokens[i]))]
        for encoding, end in plan.source_chunks:
            encoding.advance(end)
        return choose(contexts, plan.samples)


class UnpagedRunner:
    costs = StepCosts()
    paged = False
    self_draft = draft_model = None
    memory_bound_tokens = max_idle_pages = 0

    def __init__(self, pages):
        self.num_pages, self.held = pages, {}

    def begin_source(self, tokens, pages, lora):
        return None

    def execute(self, plan):
        for parent, child in plan.forks:
            self.held[child] = self.held[parent].copy()
        for released in plan.released:
            del self.held[released]
        self.held |= {source_id: plan.encoder.tokens[i] for i, source_id in enumerate(plan.encoder.sequence_ids)}
        decoder, contexts = plan.decoder, []
        for i, sequence_id in enumerate(decoder.sequence_ids):
            seen = self.held.setdefault(sequence_id, [])
            assert decoder.starts[i] == len(seen)
            for token in decoder.tokens[i]:
                seen.append(token)
                contexts.append((self.held[decoder.source_ids[i]] if decoder.source_ids else None, seen.copy()))
        return choose(contexts, plan.samples)


def limits(sequences, tokens, caches_prefixes=True, speculates=True, seconds=None):
    return EngineConfig(
        max_num_seqs=sequences,
        max_num_batched_tokens=tokens,
        enable_prefix_caching=caches_prefixes,
        enable_speculation=speculates,
        max_step_seconds=seconds,
    )


def make_groups(model, calls):
    processor, heard = InputProcessor(model.llm._spec), [[] for _ in calls]
    requests = [processor.process([prompt], None, {"eos_token_id": 3, **given})[0] for prompt, given in calls]
    return [SequenceGroup(request, inbox.append) for request, inbox in zip(requests, heard, strict=True)], heard


def finish(core):
    for _ in range(20_000):
        if not core.has_work:
            return
        core.step()
    raise AssertionError("the scheduler makes no progress")
