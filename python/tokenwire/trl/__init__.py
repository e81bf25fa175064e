"""Makes TRL's trainers use Tokenwire where they would use a vLLM server."""

import functools
import os

from trl.trainer import async_grpo_trainer, grpo_trainer, rloo_trainer

from .asynchronous import Control, WeightTransfer, rollout_worker
from .configs import POST_INITS
from .generation import Generation
from .trainers import METHODS

__all__ = ["use_tokenwire"]


def use_tokenwire(
    weights_root: str | os.PathLike[str] | None = None,
    *,
    adapter: str | None = "trl",
    key: str | None = None,
    probe: bool = True,
    tolerance: float | None = None,
    replay: bool = True,
) -> None:
    """Applies to the configs and trainers that are built afterwards. The server's address is the one in their config.

    Pushes are uploaded, or go through `weights_root`, a folder under the server's --weights-root.
    A PEFT model is served as the adapter `adapter`. With None, it is merged into the weights at every step.
    `probe` and `tolerance` are those of each push. With `replay`, the trainer uses the sampler's experts and masks.
    """
    # TRL has no hook for any of these, so each is replaced where a trainer looks it up.
    generation = functools.partial(
        Generation, weights_root=weights_root, adapter=adapter, key=key, probe=probe, tolerance=tolerance, replay=replay
    )
    for trainer in (grpo_trainer, rloo_trainer):
        vars(trainer)["VLLMGeneration"] = generation
    for (trainer_class, name), method in METHODS.items():
        setattr(trainer_class, name, method)
    for config_class, post_init in POST_INITS.items():
        config_class.__post_init__ = post_init
    vars(async_grpo_trainer).update(
        AsyncVLLMClient=functools.partial(Control, weights_root=weights_root, key=key),
        WeightTransferClient=WeightTransfer,
        AsyncRolloutWorker=functools.partial(rollout_worker, key=key),
    )
