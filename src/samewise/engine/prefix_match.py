"""How far the prefix cache can take a sequence."""

from typing import NamedTuple

from samewise._native import PAGE_TOKENS
from samewise.backends.runner import NO_PAGE, CacheLayout, first_block_seen
from samewise.decoding.search import SearchState
from samewise.engine.page_pool import PagePool, chain_hash
from samewise.engine.page_table import PageTable


class PrefixMatch(NamedTuple):
    length: int
    prefix_hash: bytes
    pages: list[int]
    """Those that its table lacks."""
    state: list[int]
    num_shared: int
    """How far the layers without a window have their pages."""


def page_key(prefix_hash: bytes, place: int) -> bytes:
    """Those tokens have a page for each group of layers, and perhaps the pages of a state after them."""
    return prefix_hash + place.to_bytes(4)


def match_prefix(pool: PagePool, layout: CacheLayout, table: PageTable, search: SearchState, index: int) -> PrefixMatch:
    """A sequence can go on from where all its layers have what they read: every key, a window's keys, or a state."""
    windows, start = layout.windows, table.num_computed
    hashes, found = [table.prefix_hash], list[list[int | None]]()
    for end in range(start + PAGE_TOKENS, search.first_position_to_run + 1, PAGE_TOKENS):
        prefix_hash = chain_hash(hashes[-1], search.tokens(index, end - PAGE_TOKENS, end))
        pages = [pool.find(page_key(prefix_hash, group)) for group in range(len(windows))]
        if None in pages and any(page is None and not window for page, window in zip(pages, windows, strict=True)):
            break
        hashes.append(prefix_hash)
        found.append(pages)
    num_shared = start + len(found) * PAGE_TOKENS
    for count in range(len(found), 0, -1):
        length = start + count * PAGE_TOKENS
        firsts = [max(first_block_seen(length, window) - start // PAGE_TOKENS, 0) for window in windows]
        seen = ((block, group) for group, first in enumerate(firsts) for block in reversed(range(first, count)))
        state = _find_state(pool, layout, hashes[count])
        if state is not None and all(found[block][group] is not None for block, group in seen):
            taken = [
                NO_PAGE if page is None or block < first else page
                for block in range(count)
                for page, first in zip(found[block], firsts, strict=True)
            ]
            return PrefixMatch(length, hashes[count], taken, state, num_shared)
    return PrefixMatch(start, table.prefix_hash, [], [], num_shared)


def _find_state(pool: PagePool, layout: CacheLayout, prefix_hash: bytes) -> list[int] | None:
    state = []
    for place in range(len(layout.windows), len(layout.windows) + layout.state_pages):
        if (page := pool.find(page_key(prefix_hash, place))) is None:
            return None
        state.append(page)
    return state
