"""Trains an adapter on the episodes of agent.py, with group-relative advantages. See docs/training.md."""

import argparse
import asyncio
import json
import random
import re
import time
import uuid

import agent
import torch
from openai import AsyncOpenAI
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import tokenwire

ADAPTER = "agent"
GROUPS = 2
GROUP_SIZE = 8
THINGS = ["key", "coin", "ring", "map", "pen", "cup", "hat", "book"]
TOLERANCE = 1e-3
CLIP = 0.3


class Boxes:
    """One episode's world. The same seed gives the same contents and question."""

    def __init__(self, seed):
        draw = random.Random(seed)
        self.contents = dict(zip(agent.BOXES, draw.sample(THINGS, len(agent.BOXES)), strict=True))
        self.wanted = draw.choice(agent.BOXES)
        self.question = f"What is in the {self.wanted} box?"
        self.opened = None

    def open(self, box):
        self.opened = box
        return f"The {box} box holds a {self.contents[box]}."


def score(world, answer):
    """Half for opening the right box, and half for naming what was found and no other thing."""
    named = set(re.findall(r"[a-z]+", answer.lower())) & set(THINGS)
    return 0.5 * (world.opened == world.wanted) + 0.5 * (named == {world.contents.get(world.opened)})


async def play(server, sdk, session, group, seed, reward):
    # The agent asks for the base model at temperature 0, which would make a group's episodes all alike.
    key = await server.update_session(session, group=group, model=ADAPTER, sampling={"temperature": 1, "seed": seed})
    # This key opens only this session, so the agent can neither read its group's answers nor set its own reward.
    client = sdk.with_options(base_url=server.session_url(session), api_key=key)
    world = Boxes(group)
    answer = await agent.answer(client, world.question, world.open)
    await server.update_session(session, reward=reward(world, answer), closed=True)


def backward(model, batch, rows):
    """Adds one group's gradient. Returns the largest gap between the trainer's logprobs and the server's."""
    ids, mask = batch.input_ids[rows], batch.loss_mask[rows]
    # Most tokens are prompt, and need no logits. A token is predicted one position before its own.
    columns = mask.any(0).nonzero()[:, 0]
    logits = model(ids, attention_mask=batch.attention_mask[rows], logits_to_keep=columns - 1, use_cache=False).logits
    logits = logits / batch.temperatures[rows][:, columns, None]
    logprobs = logits.log_softmax(-1).gather(-1, ids[:, columns, None]).squeeze(-1)
    log_ratio = (logprobs - batch.logprobs[rows][:, columns]) * mask[:, columns]

    rewards = batch.rewards[rows]
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    # Here the ratio is 1. The clipping is for train_async.py, whose episodes come from slightly older weights.
    gains = [ratio * advantages[:, None] for ratio in (log_ratio.exp(), log_ratio.exp().clamp(1 - CLIP, 1 + CLIP))]
    loss = -torch.minimum(*gains).sum() / batch.loss_mask.sum()
    loss.backward()
    return log_ratio.abs().max().item()


async def train(server, sdk, model, steps, learning_rate, reward=score):
    """Yields each step's batch, and its largest logprob gap."""
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=learning_rate)
    run = uuid.uuid4().hex
    # The server may still hold the weights of an earlier run.
    await server.push_weights(model, without_adapter=True)
    await server.push_adapter(ADAPTER, model)

    for step in range(steps):
        prefix = f"{run}/{step}/"
        seeds = range(step * GROUPS * GROUP_SIZE, (step + 1) * GROUPS * GROUP_SIZE)
        await asyncio.gather(
            *(play(server, sdk, f"{prefix}{seed}", str(seed // GROUP_SIZE), seed, reward) for seed in seeds)
        )
        batch = await server.fetch_batch(prefix)
        await server.delete_sessions(prefix)

        gaps = [backward(model, batch, batch.groups == group) for group in batch.groups.unique()]
        assert all(gap < TOLERANCE for gap in gaps), f"The trainer's logprobs and the server's differ by {gaps}"
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        await server.push_adapter(ADAPTER, model)
        yield batch, max(gaps)


def policy(name):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights-root", help="push through the server's --weights-root, and not by upload")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    args = parser.parse_args()

    start = time.monotonic()
    async with (
        tokenwire.AsyncClient(args.url, weights_root=args.weights_root) as server,
        AsyncOpenAI(api_key="none", base_url=args.url) as sdk,
    ):
        async for batch, gap in train(server, sdk, policy(args.model), args.steps, args.learning_rate):
            reward, seconds = round(batch.rewards.mean().item(), 3), round(time.monotonic() - start)
            print(json.dumps({"reward": reward, "gap": gap, "seconds": seconds}), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
