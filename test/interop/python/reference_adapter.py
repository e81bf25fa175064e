"""What PEFT saves and computes."""

import json
import os
import pathlib

import peft
import torch
import transformers

torch.set_grad_enabled(False)


def _base(model, kind):
    return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(model, dtype=torch.float32)


def save_and_score(model, folder, settings, dtype, ids, kind="CausalLM", saving=None):
    """Saves a random adapter. Returns each later token's logprob under that folder, in float32."""
    torch.manual_seed(0)
    network = peft.get_peft_model(_base(model, kind), peft.LoraConfig(**settings))
    for name, parameter in network.named_parameters():
        if "lora_B" in name:
            parameter.normal_(0, 0.05)
        elif parameter.requires_grad and "lora_A" not in name and "lora_embedding_B" not in name:
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    network.to(getattr(torch, dtype)).save_pretrained(folder, **(saving or {}))
    return score(model, folder, ids, kind)


def score(model, folder, ids, kind="CausalLM"):
    tokens = torch.tensor([ids])
    logprobs = peft.PeftModel.from_pretrained(_base(model, kind), folder)(tokens).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, tokens[0, 1:, None])[:, 0].tolist()


class _Command:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def save_pickles(model, root):
    """Saves one model with save_pretrained, and with torch.save in several ways, each in a folder of its own."""
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    network.model.norm.weight.mul_(1.5)
    network.save_pretrained(f"{root}/safetensors")
    state = network.state_dict()

    def save(name, files, **options):
        network.config.save_pretrained(f"{root}/{name}")
        for file, value in files.items():
            torch.save(value, f"{root}/{name}/{file}", **options)

    def as_view(at, tensor):
        if tensor.dim() == 1:
            tensor = torch.nn.Parameter(torch.stack([tensor + 1, tensor], 1)[:, 1])
            tensor.tensor_model_parallel = False
            return tensor
        return tensor.T.contiguous().T if at % 2 else torch.cat([tensor + 1, tensor], 1)[:, tensor.shape[1] :]

    single = "pytorch_model.bin"
    save("single", {single: state})
    # DeepSpeed's tensors are slices of one flat buffer.
    slices = torch.cat([each.flatten() for each in state.values()]).split([each.numel() for each in state.values()])
    save("flat", {single: {name: part.view(state[name].shape) for name, part in zip(state, slices, strict=True)}})
    views = {name: as_view(at, tensor) for at, (name, tensor) in enumerate(state.items())}
    save("strided", {single: {**views, "model.norm._extra_state": None}}, pickle_protocol=4)
    shard = "pytorch_model-0000{}-of-00003.bin".format
    places = {name: shard(3 if "lm_head" in name else 1 + at % 2) for at, name in enumerate(state)}
    save("sharded", {file: {name: state[name] for name in state if places[name] == file} for file in places.values()})
    pathlib.Path(f"{root}/sharded/{single}.index.json").write_text(json.dumps({"weight_map": places}))

    save("command", {single: {**state, "extra": _Command(f"{root}/ran")}})
    save("nested", {single: {"module": state}})
    save("legacy", {single: state}, _use_new_zipfile_serialization=False)
    save("expanded", {single: {"huge": torch.zeros(1).expand(2**20, 2**20)}})
