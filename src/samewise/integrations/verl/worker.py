"""What each training worker holds: it sends the weights to the server beside it."""

import os
from typing import Any

import ray
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.utils import ensure_async_iterator

from samewise.checkpoint.named_weights import read_weights
from samewise.errors import InputError
from samewise.integrations.verl.server import server_name

_BUCKET_BYTES = 256 << 20


class Rollout(BaseRollout):
    def __init__(self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1) -> None:
        super().__init__(config, model_config, device_mesh)
        self._name = server_name(int(os.environ.get("RANK", "0")) if replica_rank == -1 else replica_rank)

    @property
    def _server(self) -> Any:
        """It starts later than the worker."""
        return ray.get_actor(self._name)

    async def resume(self, tags: list[str]) -> None:
        await self._server.wake_up.remote(tags)

    async def release(self) -> None:
        await self._server.sleep.remote()

    async def update_weights(
        self, weights: Any, wire_format: str = "named_tensors", global_steps: int | None = None, **others: Any
    ) -> None:
        if wire_format != "named_tensors":
            raise InputError(f"samewise takes whole tensors, not {wire_format}. Use another checkpoint engine.")
        if others.get("peft_config") is not None:
            raise InputError("samewise takes merged weights. Set actor_rollout_ref.model.lora.merge=true.")
        server, bucket, size = self._server, dict[str, Any](), 0
        await server.begin_update.remote()
        async for name, tensor in ensure_async_iterator(weights):
            bucket |= read_weights(iter([(name, tensor)]))
            if (size := size + bucket[name].nbytes) >= _BUCKET_BYTES:
                await server.stage_weights.remote(bucket)
                bucket, size = {}, 0
        await server.stage_weights.remote(bucket)
        await server.finish_update.remote(global_steps)
