"""The figures of docs/replay.md: how far a trainer is from a running server, with its own experts and the server's."""

import argparse
import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tokenwire
from tokenwire import replay
from tokenwire.replay.experts import mixture_of

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "A train covers 210 km in 90 minutes. What is its speed in metres a second? Show your steps.",
    "Tell a short story about a lighthouse.",
    "Compare TCP and UDP.",
    "Wie backt man ein einfaches Brot?",
    "Prove that the square root of 2 is irrational.",
    "Plan a weekend in Lisbon.",
]


@torch.no_grad()
def forward(model, sample, routed_experts):
    """The output's logprobs, and the experts that every position but the last went to."""
    input_ids, used = torch.tensor([sample.prompt_ids + sample.token_ids]), []
    hooks = [
        block.experts.register_forward_pre_hook(lambda _, args: used.append(args[1][:-1]))
        for block in mixture_of(model).blocks
    ]
    with replay.use_experts(model, routed_experts):
        logits = model(input_ids, use_cache=False).logits
    for hook in hooks:
        hook.remove()
    return replay.token_logprobs(logits, input_ids)[0, len(sample.prompt_ids) :], torch.stack(used, 1)


def compare(model, samples, replays):
    gaps, differing = [], []
    for sample in samples:
        routes = torch.from_numpy(sample.routed_experts)
        whole = torch.cat([routes, torch.full_like(routes[:1], -1)])[None]
        logprobs, used = forward(model, sample, whole if replays else None)
        gaps.append(logprobs - torch.tensor(sample.logprobs))
        differing.append((used.sort().values != routes.sort().values).any(-1))
    gaps, differing = torch.cat(gaps), torch.cat(differing).float()
    return {
        "tokens with other experts in some layer": differing.amax(-1).mean(),
        "routings with other experts": differing.mean(),
        "mean gap": gaps.abs().mean(),
        "99th percentile": gaps.abs().quantile(0.99),
        "largest gap": gaps.abs().max(),
        "KL": (gaps.double().expm1() - gaps).mean(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="what the server serves")
    parser.add_argument("--dtype", nargs="+", default=["bfloat16"], help="the trainer's")
    args = parser.parse_args()

    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    samples = tokenwire.Client(args.url).generate(prompts, max_tokens=128, seed=0, return_routed_experts=True)
    counts = {name: sum(len(getattr(sample, name)) for sample in samples) for name in ("prompt_ids", "token_ids")}
    print(json.dumps(counts), flush=True)
    for dtype in args.dtype:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        for replays in (False, True):
            figures = {name: float(f"{value:.3g}") for name, value in compare(model, samples, replays).items()}
            print(json.dumps({"trainer": dtype, "replay": replays, **figures}), flush=True)
