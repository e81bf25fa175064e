"""Turns through the training client of verifiers, which prime-rl uses."""

import numpy
from verifiers.v1 import graph
from verifiers.v1.clients.train import TrainClient
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.dialects import ChatDialect
from verifiers.v1.trace import Trace
from verifiers.v1.types import SamplingConfig


async def turn(url, model, messages, sampling):
    client = TrainClient(TrainClientConfig(base_url=f"{url}/v1", api_key_var="TOKENWIRE_API_KEY"))
    body = {"model": model, "messages": messages}
    response = await client.get_response(ChatDialect(), body, SamplingConfig(**sampling), session_id="rollout-1")
    return {
        "prompt_ids": response.tokens.prompt_ids,
        "completion_ids": response.tokens.completion_ids,
        "logprobs": response.tokens.completion_logprobs,
        "content": response.message.content,
        "finish_reason": response.finish_reason,
    }


async def episode(url, model, questions, sampling):
    """The one branch of a trace, as prime-rl trains on it."""
    client = TrainClient(TrainClientConfig(base_url=f"{url}/v1", api_key_var="TOKENWIRE_API_KEY"))
    dialect = ChatDialect()
    trace = Trace.model_construct()
    messages = []
    for question in questions:
        messages.append({"role": "user", "content": question})
        body = {"model": model, "messages": messages}
        pending = graph.prepare_turn(trace, dialect.parse_request(body).messages, None)
        response = await client.get_response(dialect, body, SamplingConfig(**sampling), turn=pending)
        pending.commit(response)
        messages.append({"role": "assistant", "content": response.message.content})
    [branch] = trace.branches
    masks = numpy.split(branch.sampling_mask.ids, numpy.cumsum(branch.sampling_mask.counts)[:-1])
    return {"ids": branch.token_ids, "routes": branch.routed_experts.tolist(), "masks": [row.tolist() for row in masks]}
