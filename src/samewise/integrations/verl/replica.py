"""What verl's driver holds: it starts one server beside each worker."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.workers.rollout.replica import RolloutReplica

from samewise.errors import InputError
from samewise.integrations.verl.server import RolloutServer, server_name


def _whereabouts(_: Any) -> tuple[str, list[str]]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_accelerator_ids().get("GPU", [])


class Replica(RolloutReplica):
    async def launch_servers(self) -> None:
        if self.world_size != 1:
            raise InputError(
                "samewise runs one whole model in each replica. Set the rollout's tensor_model_parallel_size, "
                "data_parallel_size and pipeline_model_parallel_size to 1."
            )
        node, gpus = await self.workers[0].__ray_call__.remote(_whereabouts)
        role = "_reward" if self.is_reward_model else "_teacher" if self.is_teacher_model else ""
        # It shares the worker's GPU, which Ray must neither count again nor hide.
        variables = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        server = (
            ray.remote(RolloutServer)
            .options(
                name=server_name(self.replica_rank) + role + self.name_suffix,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
                runtime_env={"env_vars": variables} if gpus else None,
                max_concurrency=self.max_concurrency,
            )
            .remote(self.config, self.model_config, self.rollout_mode, self.replica_rank)
        )
        self._server_address = await server.listen.remote()
        self.servers, self._server_handle = [server], server
