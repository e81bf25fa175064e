"""What GRPOTrainer and RLOOTrainer do besides their own steps: loss masks, and replay."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from trl.trainer.grpo_trainer import GRPOTrainer
from trl.trainer.rloo_trainer import RLOOTrainer

from .generation import Forced, Generation
from .replay import Row, replaying

Method = Callable[..., Any]

# TRL shuffles and splits a list among a batch's tensors along with them.
_ROWS = "tokenwire_rows"


def _generate_grpo(own: Method, trainer: Any, prompts: Any) -> tuple[Any, ...]:
    generation = trainer.vllm_generation
    # A rollout function returns tokens of its own making, and no masks to go with their logprobs.
    sampled_here = trainer.rollout_func is None
    generation.sampler.corrected = sampled_here and trainer.vllm_importance_sampling_correction
    prompt_ids, completion_ids, mask, completions, logprobs, entries, *rest = own(trainer, prompts)
    generation.rows = list(map(Row.join, prompt_ids, completion_ids, entries)) if entries else None
    # Forced tokens join the mask that keeps tool results out of the loss.
    if any(isinstance(logprob, Forced) for row in logprobs or [] for logprob in row):
        mask = [
            [0 if isinstance(logprob, Forced) else kept for kept, logprob in zip(keeps, row, strict=True)]
            for keeps, row in zip(mask or [[1] * len(row) for row in logprobs], logprobs, strict=True)
        ]
    return prompt_ids, completion_ids, mask, completions, logprobs, None, *rest


def _generate_rloo(own: Method, trainer: Any, prompts: Any) -> tuple[Any, ...]:
    prompt_ids, completion_ids, *rest = own(trainer, prompts)
    generation = trainer.vllm_generation
    generation.rows = generation.entries and list(map(Row.join, prompt_ids, completion_ids, generation.entries))
    return prompt_ids, completion_ids, *rest


def _generate_and_score(own: Method, trainer: Any, inputs: Any) -> Any:
    batch = own(trainer, inputs)
    rows = trainer.vllm_generation.rows
    return batch if rows is None else batch | {_ROWS: rows}


def _prepare_inputs(own: Method, trainer: Any, inputs: Any) -> Any:
    batch = own(trainer, inputs)
    trainer.vllm_generation.rows = batch.get(_ROWS)
    return batch


def _logprobs(own: Method, trainer: Any, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    rows = trainer.vllm_generation.rows
    forward = model if rows is None else replaying(model, rows, experts=not _is_reference(trainer, model))
    return own(trainer, forward, *args, **kwargs)


def _is_reference(trainer: Any, model: torch.nn.Module) -> bool:
    """The reference policy has its own experts. Under PEFT it is the trained model, with no adapter or with `ref`."""
    if trainer.beta == 0 or trainer.ref_model is not None:
        return model is trainer.ref_model
    status = trainer.accelerator.unwrap_model(model).get_model_status()
    return status.enabled is not True or status.active_adapters == ["ref"]


def _around(own: Method, wrapper: Method) -> Method:
    @functools.wraps(own)
    def method(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        plugged = isinstance(getattr(trainer, "vllm_generation", None), Generation)
        return wrapper(own, trainer, *args, **kwargs) if plugged else own(trainer, *args, **kwargs)

    return method


METHODS = {
    (trainer, name): _around(getattr(trainer, name), wrapper)
    for trainer, generate in ((GRPOTrainer, _generate_grpo), (RLOOTrainer, _generate_rloo))
    for name, wrapper in (
        ("_generate", generate),
        ("_generate_and_score_completions", _generate_and_score),
        ("_prepare_inputs", _prepare_inputs),
        ("_get_per_token_logps_and_entropies", _logprobs),
    )
}
