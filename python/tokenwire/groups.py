"""Finished groups as an endless series of batches, for a trainer that does not wait for its rollouts."""

import dataclasses
import json
import threading
import time
import weakref
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, TypeVar, cast

import httpx2

from .connection import Connection
from .errors import ServerError, TokenwireError
from .records import LogprobsMode

if TYPE_CHECKING:
    from .batches import Batch

_T = TypeVar("_T")

_WAIT_SECONDS = 10
_RETRY_SECONDS = 0.5
# What a gateway, or a proxy in front of it, answers while a part of the fleet is being replaced.
_PASSING = (429, 502, 503, 504)


def run_blocking(call: Coroutine[Any, Any, _T]) -> _T:
    """Runs a call to its end in one step. That takes no event loop, so it also works inside a running one."""
    try:
        call.send(None)
    except StopIteration as end:
        return cast(_T, end.value)
    raise AssertionError("A blocking call awaited something other than its transport.")


def _is_passing(error: Exception) -> bool:
    return isinstance(error, httpx2.TransportError) or (isinstance(error, ServerError) and error.status in _PASSING)


@dataclasses.dataclass
class _Taker:
    """Holds the groups of one batch. Its options are those of `take_batches`."""

    calls: Connection
    prefix: str
    _: dataclasses.KW_ONLY
    group_size: int
    groups: int
    max_staleness: int | None = None
    drop_stale: bool = True
    lease_seconds: float = 60
    timeout: float | None = None
    patience: float = 300
    pad_token_id: int = 0
    logprobs_mode: LogprobsMode = "tempered"
    allow_ambiguous: bool = False

    def __post_init__(self) -> None:
        if self.groups < 1:
            raise ValueError("groups must be 1 or more.")
        self.held: list[dict[str, Any]] = []
        self.handed_out = False
        self.stale = 0
        self.renewing = threading.Lock()

    async def next_batch(self) -> "Batch | None":
        """None once `timeout` has passed without a whole batch."""
        await self.finish(trained=True)
        try:
            while await self._fill():
                if any(session["trajectories"] for group in self.held for session in group["sessions"]):
                    return self._hand_out(await self.calls._sampler(self.calls.model))
                # Episodes without a turn have nothing to train on, and would come back for ever.
                self.handed_out = True
                await self.finish(trained=True)
        except BaseException:
            await self.finish(trained=False)
            raise
        await self.finish(trained=False)
        return None

    async def finish(self, *, trained: bool) -> None:
        """Deletes the groups that were trained on, or else gives them back."""
        leases = self.leases()
        if trained and self.handed_out:
            # They stay held, and so renewed, until they are gone.
            try:
                for lease in leases:
                    await self._insist("/trajectories/delete", lease)
            finally:
                self.held, self.handed_out = [], False
            return
        # A renewal that came after this would hold the groups for one more lease.
        with self.renewing:
            self.held, self.handed_out = [], False
        for lease in leases:
            await _renew(self.calls, lease, 0)

    def leases(self) -> list[dict[str, Any]]:
        sessions: dict[str, list[str]] = {}
        for group in list(self.held):
            sessions.setdefault(group["lease"], []).extend(session["id"] for session in group["sessions"])
        return [{"lease": lease, "sessions": ids} for lease, ids in sessions.items()]

    async def _fill(self) -> bool:
        deadline = time.monotonic() + (float("inf") if self.timeout is None else self.timeout)
        while True:
            request = {
                "prefix": self.prefix,
                "group_size": self.group_size,
                "groups": self.groups - len(self.held),
                "max_staleness": self.max_staleness,
                "drop_stale": self.drop_stale,
                "lease_seconds": self.lease_seconds,
                "wait": max(0, min(_WAIT_SECONDS, deadline - time.monotonic())),
            }
            reply = await self._insist("/trajectories/take", request)
            self.stale = int(reply.headers["x-stale-groups"]) + (self.stale if self.drop_stale else 0)
            self.held += [json.loads(line) for line in reply.content.splitlines()]
            if len(self.held) == self.groups:
                await self._confirm()
            if len(self.held) == self.groups or time.monotonic() >= deadline:
                return len(self.held) == self.groups

    async def _confirm(self) -> None:
        """Forgets the groups whose lease ran out during an outage, and that another taker now has."""
        for lease in self.leases():
            try:
                await self._insist("/trajectories/renew", {**lease, "lease_seconds": self.lease_seconds})
            except ServerError as error:
                if error.code != "lease_lost":
                    raise
                self.held = [group for group in self.held if group["lease"] != lease["lease"]]

    def _hand_out(self, sampler: str | None) -> "Batch":
        from .batches import Batch

        # Two groups may have one name.
        exports = [{**each, "group": at} for at, group in enumerate(self.held) for each in group["sessions"]]
        batch = Batch.from_exports(
            exports,
            pad_token_id=self.pad_token_id,
            logprobs_mode=self.logprobs_mode,
            default_reward=None,
            skip_lost=False,
            allow_ambiguous=self.allow_ambiguous,
            sampler=sampler,
        )
        taken = [self.held[at] for at in cast(list[int], batch.group_names)]
        names, staleness = [group["group"] for group in taken], [group["staleness"] for group in taken]
        self.handed_out = True
        return dataclasses.replace(batch, group_names=names, staleness=staleness, stale_groups=self.stale)

    async def _insist(self, path: str, body: dict[str, Any]) -> httpx2.Response:
        deadline = time.monotonic() + self.patience
        while True:
            try:
                return await self.calls._request("POST", path, json=body)
            except (httpx2.TransportError, ServerError) as error:
                if not _is_passing(error) or time.monotonic() > deadline:
                    raise
            await self.calls._sleep(_RETRY_SECONDS)


async def _renew(calls: Connection, lease: dict[str, Any], seconds: float) -> None:
    """A failure needs no word here: a lease runs out by itself, and one that was lost shows when it is next used."""
    try:
        await calls._request("POST", "/trajectories/renew", json={**lease, "lease_seconds": seconds}, timeout=10)
    except (httpx2.TransportError, TokenwireError):
        return


def _keep_leases(taker: _Taker, stopped: threading.Event) -> None:
    """Runs on a thread of its own, since a training step blocks any event loop."""
    with taker.calls._blocking_twin() as calls:
        while not stopped.wait(taker.lease_seconds / 4):
            with taker.renewing:
                for lease in taker.leases():
                    run_blocking(_renew(calls, lease, taker.lease_seconds))


class _Series:
    def __init__(self, calls: Connection, prefix: str, options: dict[str, Any]) -> None:
        self._taker = _Taker(calls, prefix, **options)
        stopped = threading.Event()
        self._stop = weakref.finalize(self, stopped.set)
        threading.Thread(target=_keep_leases, args=(self._taker, stopped), daemon=True).start()

    async def _close(self, trained: bool) -> None:
        try:
            await self._taker.finish(trained=trained)
        finally:
            self._stop()


class Batches(_Series):
    """What `Client.take_batches` returns."""

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> "Batch":
        batch = run_blocking(self._taker.next_batch()) if self._stop.alive else None
        if batch is None:
            raise StopIteration
        return batch

    def __enter__(self) -> "Batches":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        run_blocking(self._close(trained=error is None))


class AsyncBatches(_Series):
    """What `AsyncClient.take_batches` returns."""

    def __aiter__(self) -> "AsyncBatches":
        return self

    async def __anext__(self) -> "Batch":
        batch = await self._taker.next_batch() if self._stop.alive else None
        if batch is None:
            raise StopAsyncIteration
        return batch

    async def __aenter__(self) -> "AsyncBatches":
        return self

    async def __aexit__(self, error: type[BaseException] | None, *_: object) -> None:
        await self._close(trained=error is None)
