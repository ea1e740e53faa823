"""Page accounting: which pages hold each sequence's keys and values, with prefix caching and copy on write."""

from collections.abc import Callable
from itertools import count

from samewise._native import PAGE_TOKENS
from samewise.backends.runner import EncodedSource, Runner, StepPlan, pages_for
from samewise.engine.page_pool import PagePool, chain_hash
from samewise.engine.sequence_group import PageTable, SequenceGroup


class KVCacheManager:
    """A page joins the prefix cache as soon as a step is planned to fill it, so that groups share work in that step."""

    def __init__(self, runner: Runner, *, caches_prefixes: bool, least_idle_tokens: int = 0) -> None:
        self.pool = PagePool(runner.num_pages, max(runner.max_idle_pages, pages_for(least_idle_tokens)))
        self.next_plan = StepPlan()
        """Holds only the page copies, forks and releases that the runner has yet to make. `fill_plan` adds the rest."""
        self.newly_cached: list[int] = []
        """The pages that have joined the prefix cache since the last plan was taken."""
        self._paged, self._caches_prefixes = runner.paged, caches_prefixes and runner.paged
        self._ids = count()
        self._epoch = 0
        self.draft_cache: KVCacheManager | None = None
        """A draft model's. It holds the twins of running groups."""
        if runner.draft_model:
            self.draft_cache = KVCacheManager(
                runner.draft_model.runner, caches_prefixes=caches_prefixes, least_idle_tokens=least_idle_tokens
            )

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
        source, lora = group.request.source_ids, group.request.lora
        root = chain_hash(b"epoch %d, adapter %d;" % (self._epoch, lora.serial if lora else -1), source or ())
        if source is not None:
            # An encoder looks both ways, so only a whole source can be reused.
            hashes = [chain_hash(b"source" + root, [index]) for index in range(pages_for(len(source)))]
            pages = [page for page_hash in hashes if (page := self.pool.find(page_hash)) is not None]
            if is_cached := len(pages) == len(hashes):
                self.pool.share(pages)
            else:
                pages = [self.pool.allocate() for _ in hashes]
            group.source = EncodedSource(next(self._ids), len(source), pages)
            group.source_hashes, group.num_encoded = hashes, len(source) if is_cached else 0
        group.page_tables = [PageTable(next(self._ids), root) for _ in group.search.sequences]
        self.reuse_prefix(group, 0)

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
            for holder in filter(None, [*group.page_tables, group.source]):
                for page in holder.pages:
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
                self.pool.share(parent.pages)
                table = PageTable(next(self._ids), parent.prefix_hash, parent.pages.copy(), parent.num_computed)
                if not self._paged:
                    self.next_plan.forks.append((parent.sequence_id, table.sequence_id))
            tables.append(table)
        for table in childless.values():
            self._release(table.sequence_id, table.pages)
        group.page_tables = tables

    def can_allocate(self, group: SequenceGroup, length: int) -> bool:
        """Enough pages to bring every sequence to that length."""
        tables, available = group.page_tables, self.pool.available
        if length * len(tables) <= available:  # The usual case, settled without counting.
            return True
        new_pages = pages_for(length) * len(tables) - sum(len(table.pages) for table in tables)
        part_filled = [table.pages[-1] for table in tables if table.num_computed % PAGE_TOKENS]
        copies = len(part_filled) - len(set(part_filled))
        return new_pages + copies <= available

    def reuse_prefix(self, group: SequenceGroup, index: int) -> None:
        table, search = group.page_tables[index], group.search
        if not self._caches_prefixes or table.num_computed % PAGE_TOKENS:
            return
        while (end := table.num_computed + PAGE_TOKENS) <= search.first_position_to_run:
            page_hash = chain_hash(table.prefix_hash, search.tokens(index, table.num_computed, end))
            if (page := self.pool.find(page_hash)) is None:
                return
            self.pool.share([page])
            table.pages.append(page)
            table.prefix_hash, table.num_computed = page_hash, end

    def allocate(self, group: SequenceGroup, index: int, end: int) -> None:
        """For that sequence's tokens up to `end`, which count as computed from now on."""
        table, pool = group.page_tables[index], self.pool
        if table.num_computed % PAGE_TOKENS and pool.references(table.pages[-1]) > 1:
            shared, table.pages[-1] = table.pages[-1], pool.allocate()
            self.next_plan.copy_from.append(shared)
            self.next_plan.copy_to.append(table.pages[-1])
            pool.release([shared])
        if len(table.pages) * PAGE_TOKENS <= end:  # It needs a new page, or fills its last one, which is then cached.
            self._grow(table, end)
            self.mark_computed(group, index, end)
        table.num_computed = end

    def mark_computed(self, group: SequenceGroup, index: int, end: int) -> None:
        """Puts the pages that this fills into the prefix cache."""
        table = group.page_tables[index]
        for full in range(table.num_computed // PAGE_TOKENS, end // PAGE_TOKENS):
            tokens = group.search.tokens(index, full * PAGE_TOKENS, (full + 1) * PAGE_TOKENS)
            table.prefix_hash = chain_hash(table.prefix_hash, tokens)
            self._cache(table.prefix_hash, table.pages[full])
        table.num_computed = end

    def allocate_draft(self, group: SequenceGroup, num_tokens: int) -> None:
        """Room after the group's only sequence. A draft token counts as computed only once it is accepted."""
        self._grow(group.page_tables[0], group.search.length + num_tokens)

    def free_draft(self, group: SequenceGroup) -> None:
        for table in group.page_tables:
            self.pool.release(table.pages[pages_for(table.num_computed) :])
            del table.pages[pages_for(table.num_computed) :]

    def _grow(self, table: PageTable, num_tokens: int) -> None:
        while len(table.pages) * PAGE_TOKENS < num_tokens:
            table.pages.append(self.pool.allocate())

    def _cache(self, page_hash: bytes, page: int) -> None:
        if self._caches_prefixes:
            self.pool.cache(page_hash, page)
            self.newly_cached.append(page)

    def _release(self, owner_id: int, pages: list[int]) -> None:
        self.pool.release(pages)
        if not self._paged:
            self.next_plan.released.append(owner_id)
