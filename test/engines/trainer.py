"""The trainer's side of the tests. It only reports; the assertions are in the tests."""

import functools
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM

import tokenwire
from tokenwire.calls import Calls
from tokenwire.probes import measure

run = SimpleNamespace(probes=[])
_post = Calls._post


async def _noting_probes(self, path, **body):
    reply = await _post(self, path, **body)
    if path == "/update_weights":
        run.probes.append(reply.get("probe"))
    return reply


Calls._post = _noting_probes


def connect(url, weights_root, model):
    run.url, run.root, run.folder = url, weights_root, model
    run.client = tokenwire.Client(url, weights_root=weights_root)


def train(steps):
    """The documented example, unchanged."""
    import grpo

    trainer = grpo.main(["--url", run.url, "--weights-root", run.root, "--model", run.folder, "--steps", str(steps)])
    logged = [entry for entry in trainer.state.log_history if "reward" in entry]
    return {
        "rewards": [entry["reward"] for entry in logged],
        "gaps": [entry["sampling/sampling_logp_difference/max"] for entry in logged],
        "probes": run.probes,
    }


@functools.lru_cache(maxsize=1)
def _model(dtype):
    model = AutoModelForCausalLM.from_pretrained(run.folder, dtype=getattr(torch, dtype)).requires_grad_(False)
    return model, [weight.clone() for weight in model.parameters()]


def _version(number, dtype="float32"):
    """The model with each tensor scaled by a factor of its own, so any version can be made again from its number."""
    model, originals = _model(dtype)
    factors = 1 + 0.03 * torch.randn(len(originals), generator=torch.Generator().manual_seed(number))
    for weight, original, factor in zip(model.parameters(), originals, factors, strict=True):
        torch.mul(original, factor, out=weight)
    return model


def push(number, dtype="float32"):
    """Returns what the server said of the probe."""
    run.client.push_weights(_version(number, dtype), version=f"v{number}")
    return run.probes[-1]


def push_damaged(number, dtype, name, damage):
    """Sends the probe of a whole version, with one tensor missing or transposed. Returns the refusal."""
    model = _version(number, dtype)
    probe, tensors = measure(model), dict(model.named_parameters())
    if damage == "missing":
        del tensors[name]
    else:
        tensors[name] = tensors[name].T
    try:
        run.client.push_weights(tensors, version=f"v{number}", probe=probe)
    except tokenwire.ServerError as error:
        return {"status": error.status, "message": error.message}
    return {"status": 200, "probe": run.probes[-1]}


def served_gap(number, dtype):
    """The mean gap between a version's logprobs and those that the server gives now."""
    probe = measure(_version(number, dtype))
    [served] = run.client.score([probe.token_ids])
    return (torch.tensor(served) - torch.tensor(probe.logprobs)).abs().mean().item()


def score(number, spans):
    """For each span, the logprobs of its `ids` from `start` on, by transformers in float32."""
    model = _version(number)

    def logprobs(ids, start, temperature):
        tokens = torch.tensor([ids])
        logits = model(tokens[:, :-1], logits_to_keep=len(ids) - start).logits[0]
        return (logits / temperature).log_softmax(-1).gather(-1, tokens[0, start:, None])[:, 0].tolist()

    return [logprobs(**span) for span in spans]
