"""Runners of a few lines, whose logits are a hash of all that a sequence can see in its cache."""

import zlib

import numpy as np

from samewise import _native
from samewise._native import PAGE_TOKENS
from samewise.backends.runner import CacheLayout, StepCosts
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
    costs, layout = StepCosts(), CacheLayout()
    paged = True
    self_draft = draft_model = None
    memory_bound_tokens = 8

    def __init__(self, pages, max_idle_pages=5):
        self.num_pages, self.max_idle_pages = pages, max_idle_pages
        self.slots, self.steps = np.full((pages, PAGE_TOKENS), -1), []

    def begin_source(self, source, pages, lora):
        return SlowEncoding(self.slots, source.tokens, pages)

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


class CheckingRunner(PagedRunner):
    """For any layout. Each slot and state holds all that its sequence had seen, and every reading checks that."""

    def __init__(self, pages, layout, max_idle_pages=5):
        super().__init__(pages, max_idle_pages)
        self.layout, self.slots = layout, {}

    def begin_source(self, source, pages, lora):
        return None

    def places(self, pages, position, seen_from=0):
        """Of that position, in each group that still sees it."""
        windows = self.layout.windows
        block = pages[position // PAGE_TOKENS * len(windows) :]
        seeing = (page for page, window in zip(block, windows, strict=False) if not 0 < window <= seen_from - position)
        return [(page, position % PAGE_TOKENS) for page in seeing]

    def execute(self, plan):
        decoder, size, contexts, written = plan.decoder, self.layout.state_pages, [], {}
        for source, target in zip(plan.copy_from, plan.copy_to, strict=True):
            self.slots |= {(target, slot): self.slots.get((source, slot)) for slot in range(PAGE_TOKENS)}
        for spans in (plan.encoder, decoder):
            for i, start in enumerate(spans.starts):
                seen = self.slots[self.places(spans.pages[i], start - 1)[0]] if start else (spans.are_long[i],)
                for position, token in enumerate(spans.tokens[i], start):
                    self.slots |= dict.fromkeys(self.places(spans.pages[i], position), seen := (*seen, token))
        for i, start in enumerate(decoder.starts):
            pages, end, source = decoder.pages[i], start + len(decoder.tokens[i]), None
            seen = self.whole(pages, start, end)
            assert seen[0] == decoder.are_long[i] >= (0 < self.layout.rope_switch < end)
            if decoder.source_ids:
                source = list(self.whole(decoder.source_pages[i], 0, decoder.source_lengths[i])[1:])
            states = decoder.states[i]
            read, new = (states[:size], states[size:]) if start else ([], states)
            assert [self.slots[page, 0] for page in read] == [seen[: start + 1]] * len(read)
            assert (len(new) >= size, written.keys() & {(page, 0) for page in states}) == (True, set())
            written |= {(page, 0): seen[: end + 1 - (len(new) - 1 - at) // size] for at, page in enumerate(new)}
            contexts += [(source, list(seen[1 : position + 2])) for position in range(start, end)]
        self.slots |= written
        return choose(contexts, plan.samples)

    def whole(self, pages, start, end):
        seen = self.slots[self.places(pages, end - 1)[0]]
        for position in range(end):
            assert all(self.slots[place] == seen[: position + 2] for place in self.places(pages, position, start))
        return seen


class UnpagedRunner:
    costs, layout = StepCosts(), CacheLayout()
    paged = False
    self_draft = draft_model = None
    memory_bound_tokens = max_idle_pages = 0

    def __init__(self, pages):
        self.num_pages, self.held = pages, {}

    def begin_source(self, source, pages, lora):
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
