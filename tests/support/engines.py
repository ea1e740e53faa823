from queue import SimpleQueue


def inspect(llm, read):
    """What `read` makes of the scheduler, once the engine has handled every earlier command."""
    answer = SimpleQueue()
    llm._engine.post(lambda scheduler: answer.put(read(scheduler)))
    return answer.get(timeout=60)


def is_empty(scheduler):
    pool = scheduler.cache.pool
    return not scheduler.running and not scheduler.waiting and pool.available == pool.size


def cache_bytes(model, pages):
    from samewise._native import PageLayout

    shape = model.llm._profile.shape
    return pages * PageLayout(shape.layers, shape.key_heads, shape.head_dim).page_bytes
