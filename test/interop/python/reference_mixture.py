"""What transformers and PEFT save and compute for a mixture of experts, in float32."""

import shutil
from pathlib import Path

import peft
import torch
import transformers

from reference_adapter import save_and_score  # noqa: F401
from tokenwire.checkpoints import full_checkpoint


def _load(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def score(model, ids, adapter=None):
    """Each later token's logprob, and for each position, each layer's experts, best first. A dense layer has zeros."""
    network = _load(model)
    config = network.config
    routes = torch.zeros(len(ids), config.num_hidden_layers, config.num_experts_per_tok, dtype=torch.long)
    for name, module in network.named_modules():
        if name.endswith(".experts"):
            layer = routes[:, int(name.split(".")[2])]
            module.register_forward_pre_hook(lambda _, given, layer=layer: (layer.copy_(given[1]), None)[1])
    if adapter:
        network = peft.PeftModel.from_pretrained(network, adapter)
    tokens = torch.tensor([ids])
    logprobs = network(tokens).logits[0, :-1].log_softmax(-1)
    return {"logprobs": logprobs.gather(1, tokens[0, 1:, None])[:, 0].tolist(), "routes": routes.flatten().tolist()}


def save_every_way(model, folder):
    """Returns the folders: in shards as published, under the names in memory, and as our client pushes a live model."""
    network = _load(model)
    network.save_pretrained(f"{folder}/published", max_shard_size="100KB")
    network.save_pretrained(f"{folder}/fused", save_original_format=False)
    with full_checkpoint(network, None, without_adapter=False, probe=False).saved_under(Path(folder)) as pushed:
        shutil.copytree(pushed, f"{folder}/pushed")
    return {name: f"{folder}/{name}" for name in ("published", "fused", "pushed")}
