"""The figures of docs/weights.md: how far rounding moves a probe on running servers, and how far faults move it."""

import argparse
import copy
import statistics
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import tokenwire
from tokenwire.probes import measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def gap(found, wanted):
    return statistics.mean(abs(a - b) for a, b in zip(found, wanted, strict=True))


def show(name, gaps):
    print(f"{name}: least {min(gaps):.2g}, median {statistics.median(gaps):.2g}, most {max(gaps):.2g}", flush=True)


def rounding(model, urls):
    """Servers of MODEL against trainers of each precision."""
    trainers = {
        name: measure(copy.deepcopy(model).to(getattr(torch, name))) for name in ("float32", "float16", "bfloat16")
    }
    with torch.autocast("cpu", torch.bfloat16):
        trainers["autocast"] = measure(model)
    for url in urls:
        [served] = tokenwire.Client(url).score([trainers["float32"].token_ids])
        print(url, {name: f"{gap(served, probe.logprobs):.2g}" for name, probe in trainers.items()}, flush=True)


@torch.no_grad()
def gap_with(model, weight, value, right):
    kept = weight.clone()
    weight.copy_(value)
    found = measure(model).logprobs
    weight.copy_(kept)
    return gap(found, right)


def step(model, learning_rate):
    """Adam's first step, on a page of prose."""
    text = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :128]
    model(tokens, labels=tokens).loss.backward()
    torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], learning_rate).step()
    model.zero_grad()
    return model


def faults(model):
    before = measure(model).logprobs
    matrices = [name for name, weight in model.named_parameters() if name.endswith("proj.weight")]
    square = [weight for weight in map(model.get_parameter, matrices) if weight.shape[0] == weight.shape[1]][::3]
    gaps = [gap_with(model, weight, weight.T.clone(), before) for weight in square]
    show(f"one of {len(gaps)} matrices transposed ({sum(each > 0.15 for each in gaps)} above 0.15)", gaps)
    for learning_rate in (1e-6, 1e-5, 1e-4):
        trained = step(copy.deepcopy(model), learning_rate)
        after = measure(trained).logprobs
        show(f"a step at {learning_rate} missing", [gap(before, after)])
        gaps = [
            gap_with(trained, trained.get_parameter(name), model.get_parameter(name), after) for name in matrices[::20]
        ]
        show(f"one of {len(gaps)} matrices skipped in it", gaps)
    torch.manual_seed(0)
    adapted = step(get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")), 3e-4)
    show("an adapter missing after one step at 3e-4", [gap(before, measure(adapted).logprobs)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="*", help=f"servers of {MODEL}; without any, the faults are measured")
    urls = parser.parse_args().urls
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    rounding(model, urls) if urls else faults(model)
