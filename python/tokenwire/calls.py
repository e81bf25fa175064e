"""Every call to the server, written once. A subclass supplies the transport."""

import functools
import json
import math
import operator
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import quote

import httpx2
import numpy as np

from .errors import ServerError, TokenwireError
from .guard import Guard
from .images import Images, image_data
from .packed import pack_ids
from .records import LogprobsMode, Probe, Sample, Scores
from .uploads import send_files, upload, upload_path

if TYPE_CHECKING:
    from .batches import Batch
    from .checkpoints import Checkpoint, Weights
    from .deltas import Deltas

# These routes take no `model` in their query.
_SHARED_ROUTES = ("/sessions", "/trajectories", "/groups", "/v1/models")


class Calls(ABC):
    """The methods await nothing but `_send` and `_sleep`, so they never suspend over a blocking transport."""

    def __init__(
        self, url: str, key: str | None, weights_root: str | os.PathLike[str] | None, guard: bool, model: str | None
    ) -> None:
        self.url = url.rstrip("/")
        self.weights_root = Path(weights_root).absolute() if weights_root else None
        self._headers = key_headers(key)
        self._guard = Guard(guard)
        self.model = model
        self._cards: dict[str, Any] = {}

    @abstractmethod
    async def _send(self, method: str, url: str, **options: Any) -> httpx2.Response: ...

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...

    @abstractmethod
    def _blocking_twin(self) -> AbstractContextManager["Calls"]:
        """The same calls, for another thread."""

    async def _request(self, method: str, path: str, **options: Any) -> httpx2.Response:
        if self.model and not path.startswith(_SHARED_ROUTES):
            options["params"] = {**options.get("params", {}), "model": self.model}
        reply = await self._send(method, self.url + path, headers=self._headers, **options)
        if not reply.is_success:
            raise ServerError.from_reply(reply)
        if ignored := reply.headers.get("x-ignored-fields"):
            raise TokenwireError(f"The server does not know these fields, and ignored them: {ignored}")
        return reply

    async def _post(self, path: str, **body: Any) -> Any:
        return (await self._request("POST", path, json=body)).json()

    async def _card(self, model: str | None) -> Any:
        return (await self._request("GET", f"/v1/models/{quote(model or 'default', safe='')}")).json()

    async def _sampler(self, model: str | None) -> str | None:
        """The `model` in the spans of this model's tokens. An unknown name raises, where /generate might ignore it."""
        return (await self._chosen(model))[0]

    async def _chosen(self, model: str | None) -> tuple[str | None, str | None]:
        """Its sampler, and the name again if it is an adapter's."""
        if not model:
            return None, None
        card = self._cards[model] = self._cards.get(model) or await self._card(model)
        return card["sampled_as"], model if card["parent"] and card["sampled_as"] != model else None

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
            input_ids=_plain(prompts),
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
        [starts] = _plain([start if np.ndim(start) else [start] * len(sequences)])  # type: ignore[list-item]
        if any(first < 1 for first in starts):
            raise ValueError("start must be 1 or more: a sequence's first token has no logprob.")
        reply = await self._post_guarded(
            "/score",
            adapter,
            model,
            sequences=_plain(sequences),
            start=starts,
            image_data=image_data(images),
            lora_path=adapter,
            top_k=top_k,
            candidates=None if candidates is None else [pack_ids(rows) for rows in candidates],
        )
        return [Scores.from_result(result) for result in reply["scores"]]

    async def context_length(self) -> int:
        """The most tokens that a prompt and its output may have together."""
        return int((await self._card(self.model))["max_model_len"])

    async def server_info(self) -> dict[str, Any]:
        """The pool, described as one engine."""
        return dict((await self._request("GET", "/server_info", params={"config_format": "json"})).json())

    async def push_weights(
        self,
        weights: "Weights",
        *,
        version: str | int | None = None,
        config: Mapping[str, Any] | None = None,
        without_adapter: bool = False,
        collective: bool = True,
        probe: Probe | bool = True,
        tolerance: float | None = None,
        delta: bool = True,
    ) -> str:
        """Switches the pool to a model's weights, or to named tensors with an optional config.json. Returns the label.

        A PEFT model needs `without_adapter`, and then sends its base. Under torch.distributed every rank must call
        this, and each gets rank 0's result or error. With `collective=False` the calling rank acts alone.

        A model is sent with a probe, and refused if the server's logprobs differ from its own by more than `tolerance`.

        With `delta`, an upload holds only what has changed since the last, of which a temporary file keeps a copy.
        """
        from .checkpoints import full_checkpoint

        checkpoint = full_checkpoint(weights, config, without_adapter, probe)
        return await self._push(checkpoint, None, version, collective, tolerance, delta)

    async def push_adapter(
        self,
        name: str,
        weights: "Weights",
        *,
        version: str | int | None = None,
        config: Mapping[str, Any] | None = None,
        collective: bool = True,
        probe: Probe | bool = True,
        tolerance: float | None = None,
    ) -> str:
        """Serves a PEFT model's active adapter as `name`, or named tensors with their PEFT `config`. Returns the label.

        An adapter of that name is replaced. Ranks and the probe work as in `push_weights`.
        """
        from .checkpoints import adapter_checkpoint

        checkpoint = adapter_checkpoint(weights, config, probe)
        return await self._push(checkpoint, name, version, collective, tolerance)

    async def _push(
        self,
        checkpoint: "Checkpoint",
        adapter: str | None,
        version: str | int | None,
        collective: bool,
        tolerance: float | None,
        delta: bool = False,
    ) -> str:
        from .ranks import on_first_rank

        async def push() -> str:
            probe = await self._probe_field(checkpoint.probe, tolerance) if checkpoint.probe else None
            if self.weights_root is None:
                commit = functools.partial(self._update, probe=probe, weight_version=version)
                if delta:
                    return await self._deltas.push(self, checkpoint, commit)
                if adapter is None:
                    self._deltas.forget()
                async with upload(self, checkpoint.files(), adapter) as path:
                    return await commit(path)
            with checkpoint.saved_under(self.weights_root) as folder:
                if adapter is None:
                    return await self._update("/update_weights", probe, weight_dir=str(folder), weight_version=version)
                body = {"lora_name": adapter, "lora_path": str(folder), "weight_version": version}
                return await self._update("/v1/load_lora_adapter", probe, **body)

        return await self._guard.keep(adapter, on_first_rank(push, checkpoint.tensors) if collective else push())

    @functools.cached_property
    def _deltas(self) -> "Deltas":
        from .deltas import Deltas

        return Deltas()

    async def _update(self, path: str, probe: dict[str, Any] | None, **body: Any) -> str:
        try:
            reply = await self._post(path, **body, probe=probe)
        except ServerError as error:
            if error.code != "probe_not_scored":
                raise
            warnings.warn(f"The push goes without its probe. {error.message}", stacklevel=1)
            reply = await self._post(path, **body)
        return str(reply["weight_version"])

    async def open_upload(self) -> str:
        """Begins a push to which several ranks send their own tensors at once. Returns the ID that all of them use."""
        return str((await self._post("/weights/uploads"))["id"])

    async def upload_tensors(
        self, upload: str, part: str, tensors: "Weights", *, config: Mapping[str, Any] | None = None
    ) -> None:
        """Adds whole tensors of the model, and its config.json if given. No two calls may have the same `part`."""
        from .checkpoints import full_checkpoint

        await send_files(self, upload, full_checkpoint(tensors, config, False, False).files(part))

    async def commit_upload(
        self,
        upload: str,
        *,
        version: str | int | None = None,
        probe: Probe | None = None,
        tolerance: float | None = None,
    ) -> str:
        """Switches the pool to what the ranks have sent. Returns the label."""
        field = await self._probe_field(probe, tolerance) if probe else None
        return await self._guard.keep(None, self._update(upload_path(upload, "commit"), field, weight_version=version))

    async def _probe_field(self, probe: Probe, tolerance: float | None) -> dict[str, Any]:
        if not all(map(math.isfinite, probe.logprobs)):
            raise TokenwireError("The model gives logprobs that are NaN or infinite, so it was not pushed.")
        length = await self.context_length() - 1
        [token_ids] = _plain([probe.token_ids[:length]])
        logprobs = [float(logprob) for logprob in probe.logprobs[: length - 1]]
        return {"token_ids": token_ids, "logprobs": logprobs, "dtype": probe.dtype, "tolerance": tolerance}

    async def load_adapter(self, name: str, folder: str | os.PathLike[str]) -> str:
        """Serves an adapter that PEFT has saved. Returns the label.

        It is uploaded, unless the client has a `weights_root` or only the server has the folder.
        """
        saved = Path(folder).absolute()
        if self.weights_root or not saved.is_dir():
            update = self._update("/v1/load_lora_adapter", None, lora_name=name, lora_path=str(saved))
            return await self._guard.keep(name, update)
        files = ((file.name, file.read_bytes()) for file in sorted(saved.glob("adapter_*")) if file.is_file())
        async with upload(self, files, name) as path:
            return await self._guard.keep(name, self._update(path, None))

    async def unload_adapter(self, name: str) -> None:
        """Stops serving an adapter. Its running sequences end with `abort`."""
        await self._request("POST", "/v1/unload_lora_adapter", json={"lora_name": name})
        self._guard.labels.pop(name, None)
        self._cards.pop(name, None)

    async def create_snapshot(self, name: str) -> str:
        """Keeps the serving weights as a frozen model, which calls choose with `model=name`. Returns their label."""
        return str((await self._post("/snapshots", name=name))["weight_version"])

    async def delete_snapshot(self, name: str) -> None:
        """Frees a snapshot. Its running sequences end with `abort`."""
        await self._request("DELETE", f"/snapshots/{quote(name, safe='')}")
        self._cards.pop(name, None)

    async def pause(self, mode: Literal["recompute", "wait", "abort", "keep", "in_place"] = "recompute") -> None:
        """Holds new requests. By default running ones lose no token, and go on after `resume`."""
        await self._post("/pause_generation", mode=mode)

    async def resume(self) -> None:
        """Ends a pause."""
        await self._post("/continue_generation")

    async def sleep(self) -> None:
        """Frees the workers' device memory. Requests wait, and weights can still be pushed."""
        await self._post("/sleep")

    async def wake(self) -> None:
        """Ends a sleep."""
        await self._post("/wake_up")

    async def flush_cache(self) -> None:
        """Forgets every cached prefix. A push needs none: no prefix is reused across versions."""
        await self._post("/reset_prefix_cache")

    def session_url(self, session: str) -> str:
        """The base URL that keeps an OpenAI client's requests in this session."""
        return f"{self.url}{_session_path(session)}/v1"

    async def update_session(
        self,
        session: str,
        *,
        reward: float | None = None,
        rewards: Mapping[str, float] | None = None,
        turn_rewards: Mapping[str, float] | None = None,
        untrained_turns: Sequence[str] | None = None,
        group: str | int | None = None,
        metadata: Mapping[str, Any] | None = None,
        sampling: Mapping[str, Any] | None = None,
        model: str | None = None,
        closed: bool | None = None,
    ) -> str | None:
        """Creates the session if need be, and sets what is given. `sampling` and `model` override the agent's.

        Returns the key to give its agent, which opens nothing else. A server without an admin key gives None.
        """
        given = {
            "reward": None if reward is None else float(reward),
            "rewards": _floats(rewards),
            "turn_rewards": _floats(turn_rewards),
            "untrained_turns": None if untrained_turns is None else list(untrained_turns),
            "min_weight_version": None
            if closed
            else self._guard.for_sessions(await self._sampler(self.model) or "default"),
            "group": group,
            "metadata": metadata,
            "sampling": sampling,
            "model": model,
            "closed": closed,
        }
        body = {name: value for name, value in given.items() if value is not None}
        key: str | None = (await self._request("PATCH", _session_path(session), json=body)).json().get("key")
        return key

    async def list_sessions(self, prefix: str = "") -> list[dict[str, Any]]:
        """A summary of every session whose ID starts with `prefix`."""
        sessions: list[dict[str, Any]] = []
        query = {"prefix": prefix}
        while True:
            page = (await self._request("GET", "/sessions", params=query)).json()
            sessions += page["sessions"]
            if page["next"] is None:
                return sessions
            query["after"] = page["next"]

    async def export_sessions(self, prefix: str, *, peek: bool = False) -> list[dict[str, Any]]:
        """Those sessions with their trajectories. A full store may then evict them, unless this is a `peek`."""
        reply = await self._request("GET", "/trajectories", params={"prefix": prefix, "peek": peek})
        # As bytes, since text would also be split at separators that JSON leaves unescaped, such as U+2028.
        return [json.loads(line) for line in reply.content.splitlines()]

    async def fetch_batch(
        self,
        prefix: str,
        *,
        pad_token_id: int = 0,
        logprobs_mode: LogprobsMode = "tempered",
        default_reward: float | None = None,
        skip_lost: bool = False,
        allow_ambiguous: bool = False,
    ) -> "Batch":
        """Those sessions' trajectories as padded tensors.

        Raises if one is lost, running, without a reward, ambiguous, another model's, or without this mode's logprobs.
        """
        from .batches import Batch

        batch_of = functools.partial(
            Batch.from_exports,
            pad_token_id=pad_token_id,
            logprobs_mode=logprobs_mode,
            default_reward=default_reward,
            skip_lost=skip_lost,
            allow_ambiguous=allow_ambiguous,
            sampler=await self._sampler(self.model),
        )
        # An export lets the store evict its sessions, so it is made only once they are known to give a batch.
        peeked = await self.export_sessions(prefix, peek=True)
        batch = batch_of(peeked)
        exported = await self.export_sessions(prefix)
        return batch if exported == peeked else batch_of(exported)

    async def delete_sessions(self, prefix: str) -> int:
        """Removes those sessions, and returns how many there were."""
        return int((await self._request("DELETE", "/sessions", params={"prefix": prefix})).json()["deleted"])


def key_headers(key: str | None) -> dict[str, str]:
    key = key or os.environ.get("TOKENWIRE_ADMIN_KEY")
    return {"Authorization": f"Bearer {key}"} if key else {}


def _plain(rows: Sequence[Sequence[int]]) -> list[list[int]]:
    """JSON takes no NumPy or torch integer."""
    return [[operator.index(token) for token in row] for row in rows]


def _floats(numbers: Mapping[str, float] | None) -> dict[str, float] | None:
    return None if numbers is None else {name: float(number) for name, number in numbers.items()}


def _session_path(session: str) -> str:
    return f"/sessions/{quote(session, safe='')}"
