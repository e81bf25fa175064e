"""The two clients: the same calls over an asynchronous and a blocking transport."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

import httpx2

from .calls import Calls
from .groups import AsyncBatches, Batches, run_blocking

_P = ParamSpec("_P")
_T = TypeVar("_T")

_DEFAULT_URL = "http://127.0.0.1:8000"
# A request may wait out a pause of any length, and the call that ends the pause must not queue behind it.
_TIMEOUT = httpx2.Timeout(None, connect=30)
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=100)


class AsyncClient(Calls):
    """`key` defaults to $TOKENWIRE_ADMIN_KEY. Pushes are uploaded, or go through the folder `weights_root`.

    With `guard`, a server that has lost this client's last push refuses its requests. `model` chooses among a gateway's
    models, and is its first by default.
    """

    def __init__(
        self,
        url: str = _DEFAULT_URL,
        *,
        key: str | None = None,
        model: str | None = None,
        weights_root: str | os.PathLike[str] | None = None,
        guard: bool = True,
    ) -> None:
        super().__init__(url, key, weights_root, guard, model)
        self._http = httpx2.AsyncClient(timeout=_TIMEOUT, limits=_LIMITS)

    async def _send(self, method: str, url: str, **options: Any) -> httpx2.Response:
        return await self._http.request(method, url, **options)

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def _blocking_twin(self) -> contextlib.AbstractContextManager[Calls]:
        twin = _BlockingCalls(self.url, None, None, guard=False, model=None)
        # All but the transport is this client's.
        vars(twin).update(vars(self))
        return contextlib.closing(twin)

    def take_batches(self, prefix: str, *, group_size: int, groups: int, **options: Any) -> AsyncBatches:
        """As `Client.take_batches`, for `async with` and `async for`."""
        return AsyncBatches(self, prefix, {"group_size": group_size, "groups": groups, **options})

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class _BlockingCalls(Calls):
    def __init__(
        self, url: str, key: str | None, weights_root: str | os.PathLike[str] | None, guard: bool, model: str | None
    ) -> None:
        super().__init__(url, key, weights_root, guard, model)
        self.http = httpx2.Client(timeout=_TIMEOUT, limits=_LIMITS)

    async def _send(self, method: str, url: str, **options: Any) -> httpx2.Response:
        return self.http.request(method, url, **options)

    async def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def _blocking_twin(self) -> contextlib.AbstractContextManager[Calls]:
        return contextlib.nullcontext(self)

    def close(self) -> None:
        self.http.close()


def _blocking(
    call: Callable[Concatenate[Calls, _P], Coroutine[Any, Any, _T]],
) -> Callable[Concatenate["Client", _P], _T]:
    """Makes a call into a method of the blocking client."""

    @functools.wraps(call)
    def method(client: "Client", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return run_blocking(call(client._calls, *args, **kwargs))

    return method


class Client:
    """AsyncClient's methods, blocking. Threads may share one client."""

    def __init__(
        self,
        url: str = _DEFAULT_URL,
        *,
        key: str | None = None,
        model: str | None = None,
        weights_root: str | os.PathLike[str] | None = None,
        guard: bool = True,
    ) -> None:
        self._calls = _BlockingCalls(url, key, weights_root, guard, model)

    generate = _blocking(Calls.generate)
    score = _blocking(Calls.score)
    context_length = _blocking(Calls.context_length)
    server_info = _blocking(Calls.server_info)
    push_weights = _blocking(Calls.push_weights)
    push_adapter = _blocking(Calls.push_adapter)
    open_upload = _blocking(Calls.open_upload)
    upload_tensors = _blocking(Calls.upload_tensors)
    commit_upload = _blocking(Calls.commit_upload)
    load_adapter = _blocking(Calls.load_adapter)
    unload_adapter = _blocking(Calls.unload_adapter)
    create_snapshot = _blocking(Calls.create_snapshot)
    delete_snapshot = _blocking(Calls.delete_snapshot)
    pause = _blocking(Calls.pause)
    resume = _blocking(Calls.resume)
    sleep = _blocking(Calls.sleep)
    wake = _blocking(Calls.wake)
    flush_cache = _blocking(Calls.flush_cache)
    update_session = _blocking(Calls.update_session)
    list_sessions = _blocking(Calls.list_sessions)
    export_sessions = _blocking(Calls.export_sessions)
    fetch_batch = _blocking(Calls.fetch_batch)
    delete_sessions = _blocking(Calls.delete_sessions)

    def take_batches(self, prefix: str, *, group_size: int, groups: int, **options: Any) -> Batches:
        """Batches of `groups` finished groups each, oldest first. No other taker gets them.

        A batch's sessions are deleted when the next is asked for, or when a `with` block ends well. If it ends in an
        error, or the process dies, they go to the next taker. The options are `max_staleness`, `drop_stale`, `timeout`,
        `lease_seconds` and `patience`, and `fetch_batch`'s `pad_token_id`, `logprobs_mode` and `allow_ambiguous`.
        """
        return Batches(self._calls, prefix, {"group_size": group_size, "groups": groups, **options})

    def session_url(self, session: str) -> str:
        """The base URL that keeps an OpenAI client's requests in this session."""
        return self._calls.session_url(session)

    def close(self) -> None:
        self._calls.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
