"""Page accounting: which pages hold each sequence's keys and values, with prefix caching and copy on write."""

from collections.abc import Callable
from itertools import count

from samewise._native import PAGE_TOKENS
from samewise.backends.runner import NO_PAGE, EncodedSource, Runner, StepPlan, first_block_seen
from samewise.engine.page_pool import PagePool, chain_hash
from samewise.engine.page_table import PageNeeds, PageTable
from samewise.engine.prefix_match import match_prefix, page_key
from samewise.engine.sequence_group import SequenceGroup
from samewise.settings.options import EngineConfig

# A recurrent state is as large as hundreds of tokens' keys, so few are cached: where a prefill stops at the end of a
# page, and at each multiple of this in an output.
_SNAPSHOT_PERIOD = 256
_IDLE_SNAPSHOTS = 8
# Stopping a prefill to leave one costs a step. It must save so many tokens that two prompts share, or that a later
# turn of the same chat may.
_LEAST_SHARED, _LEAST_KEPT = 32, 128


class KVCacheManager:
    """A page joins the prefix cache as soon as a step is planned to fill it, so that groups share work in that step."""

    def __init__(self, runner: Runner, config: EngineConfig) -> None:
        self._layout = runner.layout
        self.needs = needs = PageNeeds(runner.layout, config.max_num_batched_tokens)
        idle_pages = max(runner.max_idle_pages, needs.of_source(config.prefix_cache_tokens or 0))
        self.pool = PagePool(runner.num_pages, idle_pages + _IDLE_SNAPSHOTS * needs.per_state)
        self._forgets = any(runner.layout.windows) or needs.per_state > 0
        self.next_plan = StepPlan()
        """Holds only the page copies, forks and releases that the runner has yet to make. `fill_plan` adds the rest."""
        self.newly_cached: list[int] = []
        """The pages that have joined the prefix cache since the last plan was taken."""
        self._paged, self._caches_prefixes = runner.paged, config.enable_prefix_caching and runner.paged
        self._ids = count()
        self._epoch = 0
        self.draft_cache: KVCacheManager | None = None
        """A draft model's. It holds the twins of running groups."""
        if runner.draft_model:
            self.draft_cache = KVCacheManager(runner.draft_model.runner, config)

    def take_plan(self) -> StepPlan:
        plan, self.next_plan = self.next_plan, StepPlan()
        self.newly_cached.clear()
        return plan

    def reset_prefix_cache(self) -> None:
        """No page filled so far is found again, nor any that a running sequence adds to them."""
        self._epoch += 1
        self.pool.uncache_all()
        if self.draft_cache:
            self.draft_cache.reset_prefix_cache()

    def admit(self, group: SequenceGroup) -> None:
        """Gives the group its page tables and its source's pages, with whatever the prefix cache has of them."""
        source, lora = group.request.source, group.request.lora
        origin = b"epoch %d, adapter %d;" % (self._epoch, lora.serial if lora else -1)
        group.origin_hash = root = chain_hash(origin + (source.digest() if source else b""), ())
        if source:
            # An encoder looks both ways, so only a whole source can be reused.
            hashes = [chain_hash(b"source" + root, [index]) for index in range(self.needs.of_source(source.length))]
            pages = [page for page_hash in hashes if (page := self.pool.find(page_hash)) is not None]
            if is_cached := len(pages) == len(hashes):
                self.pool.share(pages)
            else:
                pages = [self.pool.allocate() for _ in hashes]
            group.source = EncodedSource(next(self._ids), source.length, pages)
            group.source_hashes, group.num_encoded = hashes, source.length if is_cached else 0
        self.start_sequences(group)

    def start_sequences(self, group: SequenceGroup) -> None:
        """Those of its search, which has no page tables yet."""
        is_long = self.is_long(group.search.length)
        root = chain_hash(b"sequence" + group.origin_hash, [is_long])
        group.page_tables = [PageTable(next(self._ids), root, is_long) for _ in group.search.sequences]
        self.reuse_prefix(group, 0)

    def is_long(self, length: int) -> bool:
        return 0 < self._layout.rope_switch < length

    def cache_source(self, group: SequenceGroup) -> None:
        assert group.source
        for page_hash, page in zip(group.source_hashes, group.source.pages, strict=True):
            self._cache(page_hash, page)

    def uncache_since(self, count: int) -> None:
        """The pages of `newly_cached` from that index on."""
        while len(self.newly_cached) > count:
            self.pool.uncache(self.newly_cached.pop())

    def free(self, group: SequenceGroup) -> None:
        self.fork(group, [])  # No sequence has a child, so all their pages are released.
        if group.source:
            self._release(group.source.id, group.source.pages)
            group.source = group.source_encoding = None
        self.free_twin(group)

    def free_twin(self, group: SequenceGroup) -> None:
        if group.twin and self.draft_cache:
            self.draft_cache.free(group.twin)
            group.twin = None

    def freed_page_counter(self) -> Callable[[SequenceGroup], int]:
        """A function of a group: how many pages freeing it would gain, after the groups that it was given before."""
        released: dict[int, int] = {}

        def count_freed(group: SequenceGroup) -> int:
            freed = 0
            for pages in [*(table.held() for table in group.page_tables), group.source.pages if group.source else []]:
                for page in pages:
                    released[page] = released.get(page, 0) + 1
                    freed += released[page] == self.pool.references(page)
            return freed

        return count_freed

    def fork(self, group: SequenceGroup, parents: list[int]) -> None:
        """Follows the search: a parent's first child takes its page table, and the others share its pages."""
        tables, childless = [], dict(enumerate(group.page_tables))
        for index in parents:
            table = parent = group.page_tables[index]
            if childless.pop(index, None) is None:
                self.pool.share(parent.held())
                table = parent.fork(next(self._ids))
                if not self._paged:
                    self.next_plan.forks.append((parent.sequence_id, table.sequence_id))
            tables.append(table)
        for table in childless.values():
            self._release(table.sequence_id, table.held())
        group.page_tables = tables

    def can_allocate(self, group: SequenceGroup, length: int) -> bool:
        """Enough pages to bring every sequence to that length. Only before the group has its part in the step."""
        tables, needs = group.page_tables, self.needs
        # The usual case, settled without counting.
        if (length * needs.per_block + 2 * needs.per_state) * len(tables) <= self.pool.available:
            return True
        for table in tables:
            self._release_passed(table)
        part_filled = [table.pages[-1] for table in tables if table.num_computed % PAGE_TOKENS]
        copies = (len(part_filled) - len(set(part_filled))) * needs.per_block
        return sum(needs.to_grow(table.num_computed, length) for table in tables) + copies <= self.pool.available

    def reuse_prefix(self, group: SequenceGroup, index: int) -> None:
        table = group.page_tables[index]
        if not self._caches_prefixes or table.num_computed % PAGE_TOKENS:
            return
        match = match_prefix(self.pool, self._layout, table, group.search, index)
        table.num_shared = match.num_shared
        if match.length > table.num_computed:
            self.pool.share(page for page in (*match.pages, *match.state) if page != NO_PAGE)
            table.pages += match.pages
            table.prefix_hash, table.num_computed = match.prefix_hash, match.length
            if match.state:
                table.states[match.length] = match.state
            self._release_passed(table)

    def next_snapshot(self, group: SequenceGroup) -> int | None:
        """Where its prefill should stop to leave a state for others: where it parts from one, or at its last page."""
        if not (self._caches_prefixes and self.needs.per_state):
            return None
        table, last = group.page_tables[0], (group.search.length - 1) // PAGE_TOKENS * PAGE_TOKENS
        stops = ((table.num_shared, _LEAST_SHARED), (last, _LEAST_KEPT))
        return next((stop for stop, least in stops if stop - table.num_computed >= least), None)

    def allocate(self, group: SequenceGroup, index: int, end: int) -> None:
        """For that sequence's tokens up to `end`, which count as computed from now on, but for a placeholder."""
        table, pool, per_block = group.page_tables[index], self.pool, self.needs.per_block
        if self._forgets:
            self._release_passed(table)
            self._cache_state(group, table)
            self._add_state(table, end)
        if table.num_computed % PAGE_TOKENS:
            first = table.num_computed // PAGE_TOKENS * per_block
            for place in range(first, first + per_block) if pool.references(table.pages[first]) > 1 else ():
                shared, table.pages[place] = table.pages[place], pool.allocate()
                self.next_plan.copy_from.append(shared)
                self.next_plan.copy_to.append(table.pages[place])
                pool.release([shared])
        known = end - group.has_placeholders  # Such a group decodes: none is admitted in the step that preempts it.
        # It needs a new page, or fills its last one, which is then cached.
        if len(table.pages) * PAGE_TOKENS <= end * per_block:
            self._grow(table, end)
            self.mark_computed(group, index, known)
        table.num_computed = known

    def mark_computed(self, group: SequenceGroup, index: int, end: int) -> None:
        """Puts the pages that this fills into the prefix cache."""
        table, per_block = group.page_tables[index], self.needs.per_block
        for full in range(table.num_computed // PAGE_TOKENS, end // PAGE_TOKENS):
            tokens = group.search.tokens(index, full * PAGE_TOKENS, (full + 1) * PAGE_TOKENS)
            table.prefix_hash = chain_hash(table.prefix_hash, tokens)
            for place in range(per_block):
                self._cache(page_key(table.prefix_hash, place), table.pages[full * per_block + place])
        table.num_computed = end

    def allocate_draft(self, group: SequenceGroup, num_tokens: int) -> None:
        """Room after the group's only sequence. A draft token counts as computed only once it is accepted."""
        table, length = group.page_tables[0], group.search.length
        self._grow(table, length + num_tokens)
        for end in range(length + 1, length + num_tokens + 1):
            self._add_state(table, end)

    def free_draft(self, group: SequenceGroup) -> None:
        for table in group.page_tables:
            kept = self.needs.of_source(table.num_computed)
            self.pool.release(table.pages[kept:])
            del table.pages[kept:]
            for end in [end for end in table.states if end > table.num_computed]:
                self.pool.release(table.states.pop(end))

    def _grow(self, table: PageTable, num_tokens: int) -> None:
        for _ in range(self.needs.of_source(num_tokens) - len(table.pages)):
            table.pages.append(self.pool.allocate())

    def _add_state(self, table: PageTable, end: int) -> None:
        if self.needs.per_state and end not in table.states:
            state = table.states[end] = []
            state.extend(self.pool.allocate() for _ in range(self.needs.per_state))

    def _cache_state(self, group: SequenceGroup, table: PageTable) -> None:
        """The one that the last step wrote. Unlike keys, a state cannot be shared in the step that writes it."""
        if table.num_computed % (PAGE_TOKENS if group.is_prefilling else _SNAPSHOT_PERIOD) == 0:
            for place, page in enumerate(table.states.get(table.num_computed, ()), self.needs.per_block):
                self._cache(page_key(table.prefix_hash, place), page)

    def _release_passed(self, table: PageTable) -> None:
        """What neither its next token nor any later one reads. No span that is yet to run may need that."""
        if not self._forgets:
            return
        for end in [end for end in table.states if end < table.num_computed]:
            self.pool.release(table.states.pop(end))
        for group, window in enumerate(self._layout.windows):
            for block in range(
                first_block_seen(table.num_passed, window), first_block_seen(table.num_computed, window)
            ):
                place = block * self.needs.per_block + group
                if (page := table.pages[place]) != NO_PAGE:
                    table.pages[place] = NO_PAGE
                    self.pool.release([page])
        table.num_passed = table.num_computed

    def _cache(self, page_hash: bytes, page: int) -> None:
        if self._caches_prefixes:
            self.pool.cache(page_hash, page)
            self.newly_cached.append(page)

    def _release(self, owner_id: int, pages: list[int]) -> None:
        self.pool.release(pages)
        if not self._paged:
            self.next_plan.released.append(owner_id)
