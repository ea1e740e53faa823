"""The rollout `samewise` for verl. verl imports this module through its entry point, which registers it."""

from typing import Any

from verl.workers.rollout import base, replica

__all__: list[str] = []


def _load_replica() -> Any:
    from samewise.integrations.verl.replica import Replica

    return Replica


replica.RolloutReplicaRegistry.register("samewise", _load_replica)
base._ROLLOUT_REGISTRY["samewise", "async"] = "samewise.integrations.verl.worker.Rollout"
