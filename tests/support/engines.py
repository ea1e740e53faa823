from queue import SimpleQueue

from samewise.backends.cpu.runner import page_layout
from samewise.backends.layer_groups import group_layers


def inspect(llm, read):
    """What `read` makes of the engine's core, once the engine has handled every earlier command."""
    answer = SimpleQueue()
    llm._engine.post(lambda core: answer.put(read(core)))
    return answer.get(timeout=60)


def is_empty(core):
    pools = [cache.pool for cache in (core.kv_cache, core.kv_cache.draft_cache) if cache]
    return not (core.scheduler.running or core.scheduler.waiting) and all(pool.available == pool.size for pool in pools)


def cache_bytes(model, pages):
    """So many for each group of layers. In a model with a recurrent state, each eight of them bring room for three."""
    layout = page_layout(dims := model.llm._spec.dims, is_half=False)
    return (pages * len(group_layers(dims).windows) + pages * 3 // 8 * layout.state_pages) * layout.page_bytes
