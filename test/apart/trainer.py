"""TRL's GRPO on a host that shares no folder with the server. Each report is a line of JSON."""

import json
import sys
import threading
import time

import httpx2
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import tokenwire
from tokenwire.trl import use_tokenwire

IDS = list(range(20, 40))
url, model, steps = sys.argv[1:]


def report(**facts):
    print(f"\nreport {json.dumps(facts)}", flush=True)


@torch.no_grad()
def own_logprobs():
    ids = torch.tensor([IDS])
    return trainer.model.eval()(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()


def busy_worker():
    """The address of one that is sampling, from the second step on."""
    pool = httpx2.get(f"{url}/workers", timeout=None).json()
    busy = [worker["address"] for worker in pool["workers"] if worker["running"] > 0]
    return busy[0] if busy and pool["weight_version"] not in ("default", "1") else None


def hold_a_rollout():
    """Freezes one half way, until the test has killed its worker."""
    client, victim = tokenwire.Client(url), None
    while not victim:
        time.sleep(0.05)
        if busy_worker():
            client.pause("in_place")
            if victim := busy_worker():
                report(victim=victim)
                sys.stdin.readline()
            client.resume()


use_tokenwire()
config = GRPOConfig(
    output_dir="/tmp/run",
    use_vllm=True,
    vllm_mode="server",
    vllm_server_base_url=url,
    max_steps=int(steps),
    learning_rate=0.01,
    per_device_train_batch_size=8,
    num_generations=2,
    max_completion_length=48,
    use_cpu=True,
    bf16=False,
    logging_steps=1,
    save_strategy="no",
)
trainer = GRPOTrainer(
    model=model,
    args=config,
    reward_funcs=lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids],
    train_dataset=Dataset.from_dict({"prompt": [f"{index} and {'ten and ' * index}one" for index in range(8)]}),
)
untrained = own_logprobs()
threading.Thread(target=hold_a_rollout, daemon=True).start()
trainer.train()
trainer.vllm_generation.sync_weights()
history = [entry for entry in trainer.state.log_history if "reward" in entry]
report(gaps=[entry["sampling/sampling_logp_difference/max"] for entry in history], untrained=untrained)

sys.stdin.readline()
report(found=tokenwire.Client(url).score([IDS])[0], wanted=own_logprobs(), metrics=httpx2.get(f"{url}/metrics").text)
