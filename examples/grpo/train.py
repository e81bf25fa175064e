"""GRPO in one file: Tokenwire samples, PyTorch learns, and the new weights go back to Tokenwire.

The task is to add two digits within 12 tokens, which the untrained model spends on a preamble. See docs/grpo.md.
"""

import argparse
import json
import random
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import requests
import torch
from transformers import AutoModelForCausalLM

PROMPTS_PER_STEP = 4
GROUP_SIZE = 8
MAX_TOKENS = 12
TOLERANCE = 1e-3


@dataclass
class Group:
    """The samples for one prompt. The trainer needs no tokenizer: it learns from the IDs that were really sampled."""

    prompt_ids: list[int]
    output_ids: list[list[int]]
    logprobs: list[list[float]]
    rewards: list[float]


def post(url, body):
    reply = requests.post(url, json=body, timeout=600)
    if not reply.ok:
        raise SystemExit(f"{url} answered {reply.status_code}: {reply.text}")
    return reply.json()


def publish(url, model, weights_root, version):
    """Tokenwire keeps its own copy, so the folder can go as soon as the call returns."""
    with tempfile.TemporaryDirectory(dir=weights_root) as folder:
        model.save_pretrained(folder)
        post(f"{url}/update_weights_from_disk", {"model_path": folder, "weight_version": version})


def reward(text, answer):
    numbers = re.findall(r"[0-9]+", text)
    if not numbers:
        return 0.0
    return 1.0 if int(numbers[-1]) == answer else 0.1


def roll_out(url, version, seed):
    a, b = random.Random(seed).choices(range(1, 10), k=2)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a} + {b}?"}]
    # Naming these keeps a model's generation_config.json from changing the distribution that the trainer computes.
    sampling = {"temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1, "seed": seed}
    body = {"messages": messages, "n": GROUP_SIZE, "max_tokens": MAX_TOKENS, "logprobs": True, "return_token_ids": True}
    reply = post(f"{url}/v1/chat/completions", body | sampling)
    assert reply["metadata"]["weight_version"] == version
    choices = reply["choices"]
    return Group(
        prompt_ids=reply["prompt_token_ids"],
        output_ids=[choice["token_ids"] for choice in choices],
        logprobs=[[entry["logprob"] for entry in choice["logprobs"]["content"]] for choice in choices],
        rewards=[reward(choice["message"]["content"], a + b) for choice in choices],
    )


def padded(rows):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


def backward(model, group):
    """Adds the group's gradient, and returns the largest gap between the trainer's logprobs and the server's."""
    outputs = padded(group.output_ids)
    mask = padded([[1.0] * len(ids) for ids in group.output_ids])
    inputs = padded([group.prompt_ids + ids for ids in group.output_ids])[:, :-1]
    logits = model(inputs, logits_to_keep=outputs.shape[1], use_cache=False).logits
    logprobs = logits.log_softmax(-1).gather(-1, outputs[..., None]).squeeze(-1)
    log_ratio = (logprobs - padded(group.logprobs)) * mask

    rewards = torch.tensor(group.rewards)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    # There is one update for each batch, so the ratio is 1 and needs no clipping.
    loss = -(log_ratio.exp() * advantages[:, None] * mask).sum() / (PROMPTS_PER_STEP * GROUP_SIZE * MAX_TOKENS)
    loss.backward()
    return log_ratio.abs().max().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights-root", type=Path, required=True, help="the server's --weights-root")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.learning_rate, fused=True)
    # The server may still hold the weights of an earlier run.
    publish(args.url, model, args.weights_root.resolve(), "step-0")

    for step in range(args.steps):
        start = time.monotonic()
        seeds = range(step * PROMPTS_PER_STEP, (step + 1) * PROMPTS_PER_STEP)
        with ThreadPoolExecutor(PROMPTS_PER_STEP) as pool:
            groups = list(pool.map(lambda seed: roll_out(args.url, f"step-{step}", seed), seeds))

        gaps = [backward(model, group) for group in groups]
        assert all(gap < TOLERANCE for gap in gaps), f"The trainer's logprobs and the server's differ by {gaps}"
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        publish(args.url, model, args.weights_root.resolve(), f"step-{step + 1}")

        mean = sum(sum(group.rewards) for group in groups) / (PROMPTS_PER_STEP * GROUP_SIZE)
        seconds = round(time.monotonic() - start, 1)
        print(json.dumps({"step": step, "reward": round(mean, 3), "logprob_gap": max(gaps), "seconds": seconds}), flush=True)


if __name__ == "__main__":
    main()
