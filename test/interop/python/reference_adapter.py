"""What PEFT saves and computes."""

import peft
import torch
import transformers

torch.set_grad_enabled(False)


def save_and_score(model, folder, settings, dtype, ids, kind="CausalLM"):
    """Saves a random adapter. Returns each later token's logprob under that folder, in float32."""
    torch.manual_seed(0)

    def base():
        return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(model, dtype=torch.float32)

    network = peft.get_peft_model(base(), peft.LoraConfig(**settings))
    for name, parameter in network.named_parameters():
        if "lora_B" in name:
            parameter.normal_(0, 0.05)
    network.to(getattr(torch, dtype)).save_pretrained(folder)
    tokens = torch.tensor([ids])
    logprobs = peft.PeftModel.from_pretrained(base(), folder)(tokens).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, tokens[0, 1:, None])[:, 0].tolist()
