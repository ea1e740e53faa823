from queue import SimpleQueue


def inspect(llm, read):
    """What `read` makes of the engine's core, once the engine has handled every earlier command."""
    answer = SimpleQueue()
    llm._engine.post(lambda core: answer.put(read(core)))
    return answer.get(timeout=60)


def is_empty(core):
    pools = [cache.pool for cache in (core.kv_cache, core.kv_cache.draft_cache) if cache]
    return not (core.scheduler.running or core.scheduler.waiting) and all(pool.available == pool.size for pool in pools)


def cache_bytes(model, pages):
    from samewise._native import PageLayout

    dims = model.llm._spec.dims
    return pages * PageLayout(dims.num_layers, dims.num_kv_heads, dims.head_dim).page_bytes
