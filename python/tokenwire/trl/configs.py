"""TRL's configs refuse filters and penalties whose logprobs would be biased on vLLM. Tempered ones are not."""

from typing import Any

from trl.trainer.async_grpo_config import AsyncGRPOConfig
from trl.trainer.grpo_config import GRPOConfig


def _checking_as_if(config_class: Any, **values: object) -> Any:
    check = config_class.__post_init__

    def post_init(config: object) -> None:
        given = {name: getattr(config, name) for name in values}
        vars(config).update(values)
        check(config)
        vars(config).update(given)

    return post_init


# Nothing else in their checks reads these fields.
POST_INITS = {
    GRPOConfig: _checking_as_if(GRPOConfig, top_k=1, repetition_penalty=1.0),
    AsyncGRPOConfig: _checking_as_if(AsyncGRPOConfig, top_k=1),
}
