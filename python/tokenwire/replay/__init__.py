"""Has a transformers model compute what the sampler did: with the same experts, and among the same tokens."""

from typing import TYPE_CHECKING, Any

import torch

from ..errors import TokenwireError
from ..models import input_device
from .experts import use_experts
from .masks import Masks

if TYPE_CHECKING:
    from ..batches import Batch

__all__ = ["Masks", "logprobs", "token_logprobs", "use_experts"]


def logprobs(model: torch.nn.Module, batch: "Batch", rows: Any = slice(None), *, processor: Any = None) -> torch.Tensor:
    """The model's counterpart of `batch.logprobs[rows]`, with gradients. `rows` is a slice or a list.

    It replays the batch's experts if it has them, and its masks if its `logprobs_mode` is `processed`. A batch with
    images needs the model's `processor`.
    """
    masks = None
    if batch.logprobs_mode == "processed":
        if batch.sampling_mask is None:
            raise TokenwireError(
                "Processed logprobs need sampling masks. Pin return_sampling_mask, or use tempered ones."
            )
        if batch.adjusted_by:
            raise TokenwireError(f"A mask cannot replay {batch.adjusted_by}. Use tempered logprobs.")
        masks = batch.sampling_mask[rows]
    inputs = {"input_ids": batch.input_ids[rows], "attention_mask": batch.attention_mask[rows]}
    if any(batch.images):
        if processor is None:
            raise ValueError("This batch has images, so it needs the model's processor.")
        inputs |= batch.image_inputs(processor, rows)
    device = input_device(model)
    inputs = {name: value.to(device) for name, value in inputs.items()}
    with use_experts(model, None if batch.routed_experts is None else batch.routed_experts[rows]):
        logits = model(**inputs, use_cache=False).logits
    temperatures = 1 if batch.logprobs_mode == "raw" else batch.temperatures[rows]
    return token_logprobs(logits, inputs["input_ids"], temperatures, masks)


def token_logprobs(
    logits: torch.Tensor, input_ids: torch.Tensor, temperatures: torch.Tensor | float = 1, masks: Masks | None = None
) -> torch.Tensor:
    """Each token's logprob in float32, from the logits that a model gave for `input_ids`. The first token has 0.

    With `masks` it is among the tokens of its mask, and 0 where that is empty.
    """
    shapes = {logits.shape[:2], input_ids.shape, input_ids.shape if masks is None else masks.counts.shape}
    if len(shapes) > 1:
        raise ValueError("The logits, the IDs and the masks must have the same rows and positions.")
    temperatures = torch.as_tensor(temperatures, device=logits.device).expand(input_ids.shape)[:, 1:]
    logits = logits[:, :-1]
    own = logits.gather(-1, input_ids[:, 1:, None].to(logits.device))[..., 0].float() / temperatures
    if masks is None:
        found = own - (logits.float() / temperatures[..., None]).logsumexp(-1)
    else:
        masks = masks[:, 1:]
        found = (own - masks.logsumexp(logits, temperatures)).where(masks.counts.to(own.device) > 0, 0)
    return torch.nn.functional.pad(found, (1, 0))
