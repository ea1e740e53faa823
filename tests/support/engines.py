from queue import SimpleQueue


def inspect(llm, read):
    """What `read` makes of the engine's core, once the engine has handled every earlier command."""
    answer = SimpleQueue()
    llm._engine.post(lambda core: answer.put(read(core)))
    return answer.get(timeout=60)


def is_empty(core):
    pool = core.kv_cache.pool
    return not core.scheduler.running and not core.scheduler.waiting and pool.available == pool.size


def cache_bytes(model, pages):
    from samewise._native import PageLayout

    dims = model.llm._spec.dims
    return pages * PageLayout(dims.num_layers, dims.num_kv_heads, dims.head_dim).page_bytes
