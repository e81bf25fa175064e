"""Registers the rollout `tokenwire` and the checkpoint engine `tokenwire`. verl imports this by an entry point."""

from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

from .checkpoint_engine import PushCheckpointEngine
from .replica import Replica

RolloutReplicaRegistry.register("tokenwire", lambda: Replica)
CheckpointEngineRegistry.register("tokenwire")(PushCheckpointEngine)
# This registry has no public way in.
_ROLLOUT_REGISTRY["tokenwire", "async"] = "tokenwire.verl.rollout.Rollout"
