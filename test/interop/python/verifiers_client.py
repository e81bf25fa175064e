"""One turn through the training client of verifiers, which prime-rl uses."""

from verifiers.v1.clients.train import TrainClient
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.dialects import ChatDialect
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
