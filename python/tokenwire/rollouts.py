"""The calls that sample and score tokens."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .connection import Connection, plain
from .errors import ServerError, TokenwireError
from .images import Images, image_data
from .packed import pack_ids
from .records import Sample, Scores


class Rollouts(Connection):
    async def _post_guarded(self, path: str, name: str | None, model: str | None, **body: Any) -> Any:
        """Only this client's own push, overtaking the request, is a reason to send it again."""
        model = model or self.model
        sampler, adapter = await self._chosen(model)
        if sampler != await self._sampler(self.model):
            # No push of this client's went there.
            return await self._post(path, model=model, **body)
        name = name or adapter
        guard = functools.partial(self._guard.fields, sampler or "default", name)
        while True:
            fields = guard()
            try:
                return await self._post(path, model=model, **fields, **body)
            except ServerError as error:
                if error.code != "weight_version_mismatch":
                    raise
                while self._guard.is_pushing(name):
                    await self._sleep(0.02)
                if guard() == fields:
                    raise

    async def generate(
        self,
        /,
        prompts: Sequence[Sequence[int]],
        *,
        images: Images | None = None,
        adapter: str | None = None,
        model: str | None = None,
        **sampling: Any,
    ) -> list[Sample]:
        """Draws `n` samples for each prompt, ordered by prompt. The model's generation_config.json has no say."""
        model = model or self.model
        sampler, named = await self._chosen(model)
        results = await self._post_guarded(
            "/generate",
            adapter or sampling.get("lora_path"),
            model,
            input_ids=plain(prompts),
            image_data=image_data(images),
            # Null lifts the route's default budget of 128 tokens, and leaves the caller's `max_tokens` in force.
            sampling_params={"max_new_tokens": None, **sampling, "return_loss_mask": True},
            lora_path=adapter,
            return_logprob=True,
            return_prompt_token_ids=True,
        )
        samples = [Sample.from_result(result) for result in results]
        # The route may ignore a name that the server has lost since this client looked it up.
        spans = (span for sample in samples for span in sample.weight_versions if span.end > span.start)
        if model and any(span.model != sampler or (named and span.adapter != named) for span in spans):
            self._cards.pop(model, None)
            raise TokenwireError(f"The server no longer has {model!r}, and other weights answered.")
        return samples

    async def score(
        self,
        sequences: Sequence[Sequence[int]],
        *,
        start: int | Sequence[int] = 1,
        images: Images | None = None,
        adapter: str | None = None,
        model: str | None = None,
        top_k: int | None = None,
        candidates: Sequence[Any] | None = None,
    ) -> list[Scores]:
        """The model's own logprob of each token in `sequence[start:]`. `start` may differ by sequence.

        `top_k` adds the likeliest tokens in each one's place. `candidates` adds the logprobs of other tokens there: for
        each sequence a row of IDs for each scored token, as lists, an array or a tensor. An ID of -1 is padding.
        """
        [starts] = plain([start if np.ndim(start) else [start] * len(sequences)])  # type: ignore[list-item]
        if any(first < 1 for first in starts):
            raise ValueError("start must be 1 or more: a sequence's first token has no logprob.")
        reply = await self._post_guarded(
            "/score",
            adapter,
            model,
            sequences=plain(sequences),
            start=starts,
            image_data=image_data(images),
            lora_path=adapter,
            top_k=top_k,
            candidates=None if candidates is None else [pack_ids(rows) for rows in candidates],
        )
        return [Scores.from_result(result) for result in reply["scores"]]
