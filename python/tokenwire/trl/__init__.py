"""Makes TRL's trainers use Tokenwire where they would use a vLLM server."""

import functools
import importlib
import os

from .generation import Generation
from .weight_transfer import WeightTransfer

__all__ = ["use_tokenwire"]


def use_tokenwire(weights_root: str | os.PathLike[str], *, adapter: str | None = "trl", key: str | None = None) -> None:
    """Applies to the trainers that are built afterwards. The server's address is the one in their config.

    A PEFT model is served as the adapter `adapter`. With None, it is merged into the weights at every step.
    """
    # TRL has no hook for either class, so each is replaced where a trainer looks it up.
    generation = functools.partial(Generation, weights_root=weights_root, adapter=adapter, key=key)
    for trainer in ("grpo", "rloo"):
        vars(importlib.import_module(f"trl.trainer.{trainer}_trainer"))["VLLMGeneration"] = generation
    transfer = functools.partial(WeightTransfer, weights_root=weights_root, key=key)
    vars(importlib.import_module("trl.trainer.async_grpo_trainer"))["WeightTransferClient"] = transfer
