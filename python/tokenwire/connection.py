"""What all calls share: the server's address, the key, and the names of its models."""

import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx2

from .errors import ServerError, TokenwireError
from .guard import Guard

# These routes take no `model` in their query.
_SHARED_ROUTES = ("/sessions", "/trajectories", "/groups", "/v1/models")


class Connection(ABC):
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
    def _blocking_twin(self) -> AbstractContextManager["Connection"]:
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

    async def context_length(self) -> int:
        """The most tokens that a prompt and its output may have together."""
        return int((await self._card(self.model))["max_model_len"])

    async def server_info(self) -> dict[str, Any]:
        """The pool, described as one engine."""
        return dict((await self._request("GET", "/server_info", params={"config_format": "json"})).json())


def key_headers(key: str | None) -> dict[str, str]:
    key = key or os.environ.get("TOKENWIRE_ADMIN_KEY")
    return {"Authorization": f"Bearer {key}"} if key else {}


def plain(rows: Sequence[Sequence[int]]) -> list[list[int]]:
    """JSON takes no NumPy or torch integer."""
    return [[operator.index(token) for token in row] for row in rows]
