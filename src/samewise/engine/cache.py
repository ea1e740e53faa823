from itertools import count

from samewise.engine.group import Group, Row
from samewise.engine.pool import PagePool, chain
from samewise.plan import PAGE_TOKENS, Runner, Source, Span, StepPlan


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Cache:
    """Gives groups their pages, and writes what the runner must do for that into the next plan.

    A page is remembered as soon as a plan fills it, so that rows share work within one step.
    """

    def __init__(self, runner: Runner, reuses_prefixes: bool) -> None:
        self.pool = PagePool(runner.pages, runner.idle_pages)
        self.plan = StepPlan()
        self._paged, self._reuses = runner.paged, reuses_prefixes and runner.paged
        self._ids = count()
        self._epoch = 0

    def forget(self) -> None:
        """No page filled so far is found again, nor any that a running row adds to them."""
        self._epoch += 1
        self.pool.forget_all()

    def open(self, group: Group) -> int:
        """Starts the group's rows, empty. Returns how many source tokens must be encoded."""
        source = group.search.request.source
        root, encoded = chain(b"epoch %d;" % self._epoch, source or ()), 0
        if source is not None:
            keys = [chain(b"source" + root, [index]) for index in range(pages_for(len(source)))]
            pages = [page for key in keys if (page := self.pool.find(key)) is not None]
            if len(pages) == len(keys):
                self.pool.share(pages)
            else:
                pages, encoded = [self.pool.allocate() for _ in keys], len(source)
            group.source = Source(source, pages, next(self._ids))
            if encoded:
                self.plan.sources.append(group.source)
                for key, page in zip(keys, pages, strict=True):
                    self._remember(key, page)
        group.rows = [Row(next(self._ids), root) for _ in group.search.live]
        return encoded

    def close(self, group: Group) -> None:
        self.branch(group, [])
        if group.source:
            self._release(group.source.id, group.source.pages)
            group.source = None

    def branch(self, group: Group, parents: list[int]) -> None:
        """A parent's first child takes its place, and the others share its pages."""
        rows, childless = [], dict(enumerate(group.rows))
        for parent in parents:
            row = group.rows[parent]
            if childless.pop(parent, None) is None:
                self.pool.share(row.pages)
                row = Row(next(self._ids), row.key, row.pages.copy(), row.computed)
                if not self._paged:
                    self.plan.forks.append((group.rows[parent].id, row.id))
            rows.append(row)
        for row in childless.values():
            self._release(row.id, row.pages)
        group.rows = rows

    def has_room(self, group: Group, length: int) -> bool:
        """To bring every row to that length."""
        rows, available = group.rows, self.pool.available
        if length * len(rows) <= available:
            return True
        growth = pages_for(length) * len(rows) - sum(len(row.pages) for row in rows)
        part_filled = [row.pages[-1] for row in rows if row.computed % PAGE_TOKENS]
        return growth + len(part_filled) - len(set(part_filled)) <= available

    def take_prefix(self, group: Group, index: int) -> None:
        row, wanted = group.rows[index], group.search.first_wanted
        while self._reuses and row.computed + PAGE_TOKENS <= wanted:
            key = chain(row.key, group.tokens(index, row.computed, row.computed + PAGE_TOKENS))
            if (page := self.pool.find(key)) is None:
                return
            self.pool.share([page])
            row.pages.append(page)
            row.key, row.computed = key, row.computed + PAGE_TOKENS

    def extend(self, group: Group, index: int, end: int) -> None:
        """Plans the row's tokens up to `end`."""
        row, pool = group.rows[index], self.pool
        start, pages = row.computed, row.pages
        if start % PAGE_TOKENS and pool.is_shared(pages[-1]):
            shared, pages[-1] = pages[-1], pool.allocate()
            self.plan.copies.append((shared, pages[-1]))
            pool.release([shared])
        if len(pages) * PAGE_TOKENS <= end:
            self._hold(row, end)
            self._settle(group, index, end)
        row.computed = end
        self.plan.spans.append(Span(group.tokens(index, start, end), start, pages, group.source, row.id))

    def try_out(self, group: Group, draft: list[int]) -> None:
        """Lengthens the span just planned for the group's only row. The guesses count for nothing until `accept`."""
        self._hold(group.rows[0], group.length + len(draft))
        self.plan.spans[-1].tokens.extend(draft)

    def accept(self, group: Group) -> None:
        """The next guess has become the row's last token."""
        self._settle(group, 0, group.length)

    def drop_guesses(self, group: Group) -> None:
        for row in group.rows:
            self.pool.release(row.pages[pages_for(row.computed) :])
            del row.pages[pages_for(row.computed) :]

    def _hold(self, row: Row, tokens: int) -> None:
        while len(row.pages) * PAGE_TOKENS < tokens:
            row.pages.append(self.pool.allocate())

    def _settle(self, group: Group, index: int, end: int) -> None:
        row = group.rows[index]
        for full in range(row.computed // PAGE_TOKENS, end // PAGE_TOKENS):
            row.key = chain(row.key, group.tokens(index, full * PAGE_TOKENS, (full + 1) * PAGE_TOKENS))
            self._remember(row.key, row.pages[full])
        row.computed = end

    def _remember(self, key: bytes, page: int) -> None:
        if self._reuses:
            self.pool.remember(key, page)

    def _release(self, identity: int, pages: list[int]) -> None:
        self.pool.release(pages)
        if not self._paged:
            self.plan.released.append(identity)
