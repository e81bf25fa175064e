"""Reads sampling masks and routed experts with each trainer's own code."""

import asyncio
import base64
import io
import random
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import aiohttp
import numpy
import requests
import torch
import transformers

from broadcasts.stand_ins import importing

BLANK = ["ray", "loguru", "skyrl.train", "miles.utils.processing_utils"]


def use(packages):
    sys.path.append(packages)


def vllm(url, prompt, sampling):
    """As vLLM's protocol says to."""
    body = {"token_ids": prompt, "sampling_params": sampling}
    choice = requests.post(f"{url}/inference/v1/generate", json=body).json()["choices"][0]
    routes = numpy.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    return {"ids": choice["token_ids"], "routes": routes.tolist(), "dtype": routes.dtype.name}


async def skyrl(package, url, prompt, sampling):
    parents = ["skyrl", "skyrl.backends", "skyrl.backends.skyrl_train", "skyrl.backends.skyrl_train.utils"]
    with importing(package, bare=[*parents, "skyrl.backends.skyrl_train.inference_servers"], blank=BLANK) as load:
        module = load("skyrl.backends.skyrl_train.inference_servers.remote_inference_client")
    client = module.RemoteGenerateClient(proxy_url=url)
    result = await client.generate(
        prompt_token_ids=prompt,
        sampling_params=sampling,
        session_id=None,
        model="default",
        return_routed_experts=True,
        return_sample_support=True,
        return_sample_support_logprobs=True,
    )
    await client.aclose()
    support = result.sample_support
    ends = numpy.cumsum(support.row_lengths)[:-1]
    return {
        "ids": result.response_ids,
        "logprobs": result.response_logprobs,
        "routes": result.routed_experts.tolist(),
        "masks": [row.tolist() for row in numpy.split(support.token_ids, ends)],
        "mask_logprobs": [row.tolist() for row in numpy.split(support.logprobs, ends)],
    }


def miles(package, url, prompt, sampling, shape):
    with importing(package, bare=["miles", "miles.rollout", "miles.rollout.generate_utils"], blank=BLANK) as load:
        module = load("miles.rollout.generate_utils.generate_endpoint_utils")
    body = {"input_ids": prompt, "sampling_params": sampling, "return_routed_experts": True}
    output = requests.post(f"{url}/generate", json=body).json()
    args = SimpleNamespace(num_layers=shape[0], moe_router_topk=shape[1])
    sample = SimpleNamespace(tokens=prompt + output["output_ids"])
    routes = module.get_rollout_topk_from_response(args, output, sample, "routed_experts")
    return {"ids": output["output_ids"], "routes": routes.tolist()}


def trl(package, url, prompt, sampling):
    use(package)
    from trl.generation import vllm_client

    # It needs vLLM only to send weights.
    vllm_client.is_vllm_available = lambda *_, **__: True
    seed = sampling.pop("seed")
    client = vllm_client.VLLMClient(url)
    output = client.generate([prompt], **sampling, generation_kwargs={"seed": seed}, return_sampling_mask=True)
    return {
        "ids": output["completion_ids"][0],
        "logprobs": [logprob for logprob, *_ in output["logprobs"][0]],
        "masks": output["sampling_mask"][0],
    }


async def trl_async(package, url, prompt, sampling):
    """The rollout loop's check of the server, and one turn."""
    use(package)
    from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

    loop = MagicMock(
        config=SimpleNamespace(
            **sampling, max_completion_length=sampling["max_tokens"], min_p=None, vllm_server_timeout=60
        ),
        vllm_server_url=url,
        sampling_replay=True,
        num_sampler_logprobs=0,
        eos_token_ids=[],
        _request_model="default",
        _retry=lambda call, **_: call(),
        _post=lambda path, body, _: asyncio.to_thread(lambda: requests.post(url + path, json=body).json()),
    )
    async with aiohttp.ClientSession() as loop.session:
        await AsyncRolloutLoop._check_sampling_replay(loop)
    random.seed(sampling["seed"])
    turn = await AsyncRolloutLoop.generate_one_turn(loop, prompt)
    return {"ids": turn.output_ids, "logprobs": turn.output_log_probs, "masks": turn.output_sampling_mask}


def reference(model, ids, temperature, top_k, top_p):
    """For each position: the experts that transformers chooses, and the next token's logprobs under its own filters."""
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        output = network(torch.tensor([ids]), output_router_logits=True)
    scores = output.logits[0] / temperature
    for warper in transformers.TopKLogitsWarper(top_k), transformers.TopPLogitsWarper(top_p):
        scores = warper(None, scores)
    chosen = [layer.topk(network.config.num_experts_per_tok).indices for layer in output.router_logits]
    rows = scores.log_softmax(-1).tolist()
    return {
        "routes": torch.stack(chosen, 1)[:-1].tolist(),
        "logprobs": [{token: value for token, value in enumerate(row) if value > -numpy.inf} for row in rows],
    }
