"""The pages of the KV cache, as numbers. vLLM calls them blocks."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import blake2b


def chain_hash(before: bytes, tokens: Sequence[int]) -> bytes:
    """A hash of these tokens after everything that `before` stands for."""
    return blake2b(before + array("i", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """Counts references to pages, and finds full ones again by their hash.

    At most `max_idle` pages stay cached with no user, and beyond that number the pool touches a new page only if all
    the others are in use. So memory follows the work and not the pool's size.
    """

    def __init__(self, size: int, max_idle: int) -> None:
        self.size, self._max_idle = size, max_idle
        self._references: list[int] = []  # Of the pages touched so far.
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._references) + len(self._free) + len(self._idle)

    def allocate(self) -> int:
        touched = len(self._references)
        if not self._free and touched < self.size and (touched < self._max_idle or not self._idle):
            self._references.append(1)
            return touched
        if not self._free:
            self._evict()
        page = self._free.pop()
        self._references[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self._references[page]:
                del self._idle[page]
            self._references[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        # From the end, so that a prefix outlasts what follows it.
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page]:
                continue
            if page in self._hash_of:
                self._idle[page] = None
            else:
                self._free.append(page)
        while len(self._idle) > self._max_idle:
            self._evict()

    def references(self, page: int) -> int:
        return self._references[page]

    def find(self, page_hash: bytes) -> int | None:
        return self._page_of.get(page_hash)

    def cache(self, page_hash: bytes, page: int) -> None:
        if page_hash not in self._page_of and page not in self._hash_of:
            self._page_of[page_hash], self._hash_of[page] = page, page_hash

    def uncache(self, page: int) -> None:
        """One that is in use."""
        if page_hash := self._hash_of.pop(page, None):
            del self._page_of[page_hash]

    def uncache_all(self) -> None:
        self._free += self._idle
        self._idle.clear()
        self._page_of.clear()
        self._hash_of.clear()

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._hash_of.pop(page)]
        self._free.append(page)
