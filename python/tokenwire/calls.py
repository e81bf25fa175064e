"""Every call to the server, written once. A subclass supplies the transport."""

from typing import Literal
from urllib.parse import quote

from .pushes import Pushes
from .rollouts import Rollouts
from .sessions import Sessions


class Calls(Rollouts, Pushes, Sessions):
    """Adds the calls that control the pool."""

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
