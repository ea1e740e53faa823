"""What a request is told when something goes wrong inside the engine."""

import logging

from samewise.errors import GenerationError, first_line

_log = logging.getLogger("samewise")


def as_generation_error(cause: Exception) -> GenerationError:
    if isinstance(cause, GenerationError):
        return cause
    if isinstance(cause, MemoryError):
        error = GenerationError("The engine ran out of memory. Lower max_num_batched_tokens or kv_cache_memory_bytes.")
    else:
        _log.debug("The engine failed.", exc_info=cause)
        error = GenerationError(f"The engine failed ({type(cause).__name__}: {first_line(cause)}).")
    error.__cause__ = cause
    return error
