"""What the plug-in's classes share: settings from verl's config, and the labels of pushes."""

import re
import uuid
from typing import Any

from verl.workers.config import HFModelConfig, RolloutConfig

from ..errors import TokenwireError

ADAPTER = "verl"


class Labels:
    """Labels one series of pushes with the trainer's steps."""

    def __init__(self) -> None:
        self.suffix = f"-{uuid.uuid4().hex[:8]}"

    def next(self, step: int | None) -> str | None:
        # Only the first has the suffix: an earlier run may have left other weights under that very step.
        suffix, self.suffix = self.suffix, ""
        return None if step is None else f"{step}{suffix}"


def step_of(label: str) -> int:
    match = re.fullmatch(r"([0-9]+)(-[0-9a-f]{8})?", label)
    if match is None:
        raise TokenwireError(
            f"Version {label} sampled, which verl did not push. The server was restarted, or another trainer uses it."
        )
    return int(match[1])


def client_options(config: RolloutConfig) -> dict[str, Any]:
    """The client's arguments."""
    if "url" not in config.engine_kwargs.get("tokenwire", {}):
        raise ValueError("Set rollout.engine_kwargs.tokenwire.url to the server's address.")
    return dict(config.engine_kwargs["tokenwire"])


def adapter_name(model: HFModelConfig) -> str | None:
    """None unless verl sends an adapter apart from the weights."""
    has_lora = model.lora_rank > 0 or model.lora.get("rank", 0) > 0
    return ADAPTER if has_lora and not model.lora.get("merge", False) else None
