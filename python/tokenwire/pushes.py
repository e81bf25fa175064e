"""The calls that send weights and adapters."""

import functools
import math
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .connection import Connection, plain
from .errors import ServerError, TokenwireError
from .records import Probe
from .uploads import send_files, upload, upload_path

if TYPE_CHECKING:
    from .checkpoints import Checkpoint, Weights
    from .deltas import Deltas


class Pushes(Connection):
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
        [token_ids] = plain([probe.token_ids[:length]])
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
