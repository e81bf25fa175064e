"""Models to push, and what transformers and PEFT compute with them."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def loaded(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def adapted(model, rank):
    """The checkpoint as it is, under an adapter that is not zero."""
    torch.manual_seed(0)
    return get_peft_model(loaded(model), LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False))


def changed(model, seed, lora=False):
    """The checkpoint with noise on every weight, and optionally under an adapter that is not zero."""
    torch.manual_seed(seed)
    base = loaded(model)
    with torch.no_grad():
        for weight in base.parameters():
            weight += 0.03 * torch.randn_like(weight)
    config = LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(base, config) if lora else base


@torch.no_grad()
def logprobs(model, ids, start=1, temperature=1):
    tokens = torch.tensor([ids])
    rows = (model(tokens).logits[0, :-1] / temperature).log_softmax(-1)
    return rows.gather(-1, tokens[0, 1:, None])[start - 1 :, 0].tolist()
