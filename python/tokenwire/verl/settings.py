"""What the plug-in's classes read from verl's config."""

from typing import Any

from verl.workers.config import HFModelConfig, RolloutConfig

ADAPTER = "verl"


def client_options(config: RolloutConfig) -> dict[str, Any]:
    """The client's arguments."""
    if "url" not in config.engine_kwargs.get("tokenwire", {}):
        raise ValueError("Set rollout.engine_kwargs.tokenwire.url to the server's address.")
    return dict(config.engine_kwargs["tokenwire"])


def adapter_name(model: HFModelConfig) -> str | None:
    """None unless verl sends an adapter apart from the weights."""
    has_lora = model.lora_rank > 0 or model.lora.get("rank", 0) > 0
    return ADAPTER if has_lora and not model.lora.get("merge", False) else None
