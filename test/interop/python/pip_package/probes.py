"""The probe that goes with a push: what it lets through, what it stops, and that the trainer does not feel it."""

import torch
from peft import get_peft_model_state_dict

import tokenwire
from tokenwire.probes import measure

from .client import failure
from .reference import changed

IDS = list(range(20, 40))


def losses_with_and_without_probes(model, wrap):
    """Three steps with dropout, with probes before each pass and between each backward pass and its step."""

    def losses(probe):
        policy = changed(model, 140, lora=True).train()
        for layer in policy.get_base_model().model.layers:
            layer.self_attn.attention_dropout = 0.1
        policy = wrap(policy)
        optimizer = torch.optim.SGD(policy.parameters(), lr=0.1)
        tokens, found = torch.tensor([IDS]), []
        for _ in range(3):
            probe(policy, without_adapter=True)
            loss = policy(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            probe(policy)
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.item())
        return found

    def probe(policy, **options):
        assert measure(policy, **options) is not None

    return {"probed": losses(probe), "plain": losses(lambda *_, **__: None)}


def probed_pushes(server, model):
    """The result of each push, and whether the server's logprobs then were what they had been."""
    client = tokenwire.Client(**server)
    old, new, adapted = changed(model, 150), changed(model, 151), changed(model, 150, lora=True)
    name = "model.layers.0.self_attn.o_proj.weight"
    adapter, config = get_peft_model_state_dict(adapted), adapted.peft_config["default"].to_dict()
    broken = changed(model, 152)
    broken.model.norm.weight.data[0] = torch.nan

    def with_tensor(tensor, **options):
        return client.push_weights(new.state_dict() | {name: tensor}, probe=measure(new), **options)

    def under_autocast():
        with torch.autocast("cpu", torch.bfloat16):
            return client.push_weights(new)

    client.push_weights(old, version="old")
    attempts = {
        "skipped": lambda: with_tensor(old.get_parameter(name)),
        "transposed": lambda: with_tensor(new.get_parameter(name).T),
        "unmerged": lambda: client.push_weights(old, probe=measure(adapted)),
        "unapplied": lambda: client.push_adapter(
            "probed",
            {key: ("lora_A" in key) * value for key, value in adapter.items()},
            config=config,
            probe=measure(adapted),
        ),
        "other_base": lambda: client.push_adapter("probed", changed(model, 151, lora=True)),
        "nan": lambda: client.push_weights(broken),
        "reused_label": lambda: client.push_weights(new, version="old"),
        "other_eos": lambda: client.push_weights(new, config=new.config.to_dict() | {"eos_token_id": 7}),
        "tolerated": lambda: with_tensor(old.get_parameter(name), tolerance=5),
        "autocast": under_autocast,
        "bfloat16": lambda: client.push_weights(changed(model, 153).bfloat16()),
        "bfloat16_adapter": lambda: client.push_adapter("probed", changed(model, 153, lora=True).bfloat16()),
    }
    results = {}
    for kind, attempt in attempts.items():
        before = client.score([IDS])
        try:
            results[kind] = {"label": attempt()}
        except tokenwire.TokenwireError as error:
            results[kind] = failure(error) | {"unchanged": client.score([IDS]) == before}
    client.unload_adapter("probed")
    return results
