"""The example that trains on an agent's episodes."""

import copy
import zlib

import train
from openai import AsyncOpenAI

import tokenwire

from .client import plain
from .reference import loaded, logprobs


async def episodes_example(server, model):
    """Each step's batch, with what transformers gives for its rows under the weights that were to sample them."""
    policy = train.policy(model)
    sampled_with = copy.deepcopy(policy)
    steps = []
    async with tokenwire.AsyncClient(**server) as client, AsyncOpenAI(base_url=server["url"], api_key="none") as sdk:
        # A model with random weights never finds the answer, and equal rewards would give no gradient.
        async for batch, _ in train.train(client, sdk, policy, 2, 0.01, lambda _, text: zlib.crc32(text.encode()) % 8):
            rows = batch.input_ids.tolist()
            steps.append(plain(batch) | {"wanted": [[0, *logprobs(sampled_with, ids)] for ids in rows]})
            sampled_with = copy.deepcopy(policy)
    return steps


def batch_ratios(server, model, prefix):
    """A batch, and each row's importance ratio as a trainer on the starting weights computes it."""
    batch = tokenwire.Client(**server).fetch_batch(prefix)
    logits = loaded(model)(batch.input_ids, attention_mask=batch.attention_mask).logits[:, :-1]
    own = (logits / batch.temperatures[:, 1:, None]).log_softmax(-1).gather(-1, batch.input_ids[:, 1:, None])[..., 0]
    return plain(batch) | {"ratios": ((own - batch.logprobs[:, 1:]) * batch.loss_mask[:, 1:]).sum(1).exp().tolist()}
