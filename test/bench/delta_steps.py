"""Takes AdamW steps on float32 weights, and pushes each in bfloat16 in three ways. Prints a JSON line for each push."""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tokenwire
from tokenwire.models import base_tensors

LEARNING_RATE = 1e-6


def trained(folder, steps, texts):
    """The weights before the first step, and after each."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    for step in range(steps + 1):
        yield {name: tensor.detach().bfloat16() for name, tensor in base_tensors(model).items()}
        if step < steps:
            ids = tokenizer(texts[step % len(texts)], return_tensors="pt").input_ids
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def push_all(way, client, versions, delta):
    sent = []
    client._calls.http.event_hooks["request"].append(lambda request: sent.append(len(request.content)))
    whole = sum(tensor.nbytes for tensor in versions[0].values())
    client.push_weights(versions[0], delta=delta)
    for weights in versions[1:]:
        sent.clear()
        started = time.perf_counter()
        client.push_weights(weights, delta=delta)
        seconds = time.perf_counter() - started
        moved = sum(sent) + (whole if client._calls.weights_root else 0)
        print(json.dumps([way, {"Seconds": seconds, "MB": moved / 1e6, "% of all": 100 * moved / whole}]), flush=True)


url, root, folder, steps, *texts = sys.argv[1:]
versions = list(trained(folder, int(steps), texts))
push_all("delta", tokenwire.Client(url), versions, True)
push_all("whole, by upload", tokenwire.Client(url), versions, False)
push_all("whole, by a local folder", tokenwire.Client(url, weights_root=root), versions, False)
