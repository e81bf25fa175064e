"""The trainer's calls on sessions."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from .connection import Connection
from .records import LogprobsMode

if TYPE_CHECKING:
    from .batches import Batch


class Sessions(Connection):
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


def _floats(numbers: Mapping[str, float] | None) -> dict[str, float] | None:
    return None if numbers is None else {name: float(number) for name, number in numbers.items()}


def _session_path(session: str) -> str:
    return f"/sessions/{quote(session, safe='')}"
