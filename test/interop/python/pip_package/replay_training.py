"""Replay of what a server sampled: from a batch, in TRL and for verl."""

import contextlib
from unittest import mock

import torch
from peft import LoraConfig
from torch.overrides import TorchFunctionMode
from transformers import TopKLogitsWarper, TopPLogitsWarper

import tokenwire
from tokenwire import replay
from tokenwire.trl import use_tokenwire

from .client import failure, plain
from .reference import loaded
from .trl_trainers import _trainer
from .verl_plugin import PROMPT, _config, _managers, _sample

TOP_P = 0.9
# The server's --max-sampling-mask, which a request without a top_k gets as one.
TOP_K = 20


class _Worst(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        flipped = {"largest": False} if func in (torch.topk, torch.Tensor.topk) else {}
        return func(*args, **kwargs or {}, **flipped)


def _contrary(model):
    """Left to itself, each router now takes the worst experts. In float32 it would agree with the server anyway."""
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.forward = _under(_Worst(), module.forward)
    return model


def _under(mode, function):
    def call(*args):
        with mode:
            return function(*args)

    return call


@torch.no_grad()
def _sampled_as(model, ids, start, temperature, filtered=True):
    """transformers' own logprobs, with its own experts and its own filters."""
    tokens = torch.tensor(ids)
    logits = model(tokens[None]).logits[0, start - 1 : -1] / temperature
    kept = TopPLogitsWarper(TOP_P)(None, TopKLogitsWarper(TOP_K)(None, logits)) if filtered else logits
    return kept.log_softmax(-1).gather(-1, tokens[start:, None])[:, 0]


def batch_replay(server, model, prefix):
    """Each mode's logprobs where there is a loss: the batch's, and those of a model that replays it."""
    client, policy, report = tokenwire.Client(**server), _contrary(loaded(model)), {}
    for mode in ("processed", "tempered", "raw"):
        batch = client.fetch_batch(prefix, logprobs_mode=mode, default_reward=0)
        rows = list(reversed(range(len(batch.sessions))))
        try:
            found, mask = replay.logprobs(policy, batch, rows), batch.loss_mask[rows]
            report[mode] = {"found": found[mask], "wanted": batch.logprobs[rows][mask]}
        except tokenwire.TokenwireError as error:
            report[mode] = failure(error)
    masks = batch.sampling_mask and batch.sampling_mask.padded()
    return plain(report | {"top_ids": batch.top_ids, "top_logprobs": batch.top_logprobs, "masks": masks})


def add(a: int) -> int:
    """Adds one.

    Args:
        a: A number.
    """
    return a + 1


def trl_replay(server, model, kind="GRPO", lora=False, tools=False, replays=True, settings=None):
    """TRL's ratios at each step, and its first logprobs with those that transformers gives on the starting weights."""
    # The probe would rightly find that a contrary model is not the server's.
    use_tokenwire(server["weights_root"], probe=False, replay=replays)
    peft_config = LoraConfig(target_modules=["q_proj", "o_proj"]) if lora else None
    settings = {"top_p": TOP_P, "gradient_checkpointing": True, "generation_kwargs": {"seed": 1}, **(settings or {})}
    trainer = _trainer(server, model, kind, peft_config, [add] if tools else None, **settings)
    _contrary(trainer.model)
    batches, compute_loss = [], trainer.compute_loss
    trainer.compute_loss = lambda *args, **options: batches.append(args[1]) or compute_loss(*args, **options)
    # Random weights write no call, so every answer counts as one.
    call = {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}],
    }
    with (
        mock.patch("trl.trainer.grpo_trainer.parse_response", return_value=call) if tools else contextlib.nullcontext()
    ):
        trainer.train()

    batch, untrained, found, wanted = batches[0], loaded(model), [], []
    for index, real in enumerate(batch["completion_mask"].bool()):
        prompt = batch["prompt_ids"][index, batch["prompt_mask"][index].bool()].tolist()
        ids = prompt + batch["completion_ids"][index, real].tolist()
        if kind == "RLOO":
            found.append(batch["old_logps"][index])
            wanted.append(_sampled_as(untrained, ids, len(prompt), trainer.temperature, filtered=False).sum())
        else:
            chosen = batch.get("tool_mask", batch["completion_mask"])[index, real].bool()
            found += batch["sampling_per_token_logps"][index, real][chosen]
            wanted += _sampled_as(untrained, ids, len(prompt), trainer.temperature)[chosen]
    steps = [entry for entry in trainer.state.log_history if "reward" in entry]
    return plain(
        {
            "ratios": [
                step.get(f"sampling/raw_importance_sampling_ratio/{end}") for step in steps for end in ("min", "max")
            ],
            "gradients": [step["grad_norm"] for step in steps],
            "kl": steps[0].get("kl"),
            "found": found,
            "wanted": wanted,
        }
    )


async def verl_experts(server, model):
    """What verl gets, and the experts that transformers chooses for the same tokens."""
    policy = loaded(model)
    tokenwire.Client(**server).push_weights(policy, version=900)
    servers, _ = await _managers(_config(server, model, "actor_rollout_ref.rollout.enable_rollout_routing_replay=True"))
    output = await _sample(servers.get_client())
    logits = policy(torch.tensor([PROMPT + output.token_ids[:-1]]), output_router_logits=True).router_logits
    wanted = torch.stack(logits, 1).topk(policy.config.num_experts_per_tok).indices
    return plain({"found": torch.from_numpy(output.routed_experts).sort().values, "wanted": wanted.sort().values})
