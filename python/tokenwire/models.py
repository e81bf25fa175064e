"""Reads a model's tensors under their checkpoint names, through DDP, FSDP, torch.compile and PEFT."""

import re
from typing import Any, cast

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

_PEFT_OWN = re.compile(r"\.(lora_|modules_to_save\.|token_adapter\.)")
_PEFT_WRAPPERS = re.compile(r"^base_model\.model\.|\.base_layer(?=\.)|\.original_module(?=\.)")


def without_peft_wrappers(name: str) -> str:
    return _PEFT_WRAPPERS.sub("", name)


def config_of(model: torch.nn.Module) -> dict[str, Any] | None:
    """The transformers config. With it, the server refuses another model that has the same shapes."""
    owner = first_with(model, "config_class")
    return None if owner is None else dict(owner.config.to_dict())


def input_device(model: torch.nn.Module) -> torch.device:
    """Where the model takes its IDs. A sharded weight may be parked elsewhere."""
    weight = first_with(model, "config_class").get_input_embeddings().weight
    device = torch.device(weight.device_mesh.device_type) if isinstance(weight, DTensor) else weight.device
    return getattr(model, "compute_device", device)


def expect_base(model: torch.nn.Module, without_adapter: bool) -> None:
    if first_with(model, "peft_config") is not None and not without_adapter:
        raise ValueError("This model has an adapter. Use push_adapter, or without_adapter=True to push only its base.")
    if first_with(model, "merged_adapters") is not None:
        raise ValueError("An adapter is merged into this model's base. Call unmerge_adapter() first.")


def base_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    tensors = {
        without_peft_wrappers(name): value for name, value in _state(model).items() if not _PEFT_OWN.search(name)
    }
    owner = first_with(model, "config_class")
    # The config can claim a tie that training has undone. Then both matrices go.
    if owner is not None and owner.get_output_embeddings().weight is owner.get_input_embeddings().weight:
        del tensors["lm_head.weight"]
    return tensors


def active_adapter(model: torch.nn.Module) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The adapter's tensors and config, as PEFT would save them."""
    from peft import PeftModel, get_peft_model_state_dict

    owner = next((module for module in model.modules() if isinstance(module, PeftModel)), None)
    if owner is None:
        raise ValueError("This is not a PeftModel. Use push_weights.")
    if len(owner.active_adapters) != 1:
        raise ValueError(f"Exactly one adapter must be active, not {owner.active_adapters}.")
    [name] = owner.active_adapters
    tensors = get_peft_model_state_dict(owner, _state(model), name, save_embedding_layers=False)
    return tensors, owner.peft_config[name].to_dict()


def _state(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    # FSDP2's tensors stay sharded, to be gathered one at a time. FSDP1 can only give them all at once.
    whole = any(isinstance(module, FullyShardedDataParallel) for module in model.modules())
    return cast(dict[str, torch.Tensor], get_model_state_dict(model, options=StateDictOptions(full_state_dict=whole)))


def first_with(model: torch.nn.Module, attribute: str) -> Any:
    return next((module for module in model.modules() if getattr(module, attribute, None)), None)
