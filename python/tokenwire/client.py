"""The two clients: the same calls over an asynchronous and a blocking transport."""

import functools
import os
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import httpx2

from .calls import Calls

_P = ParamSpec("_P")
_T = TypeVar("_T")

_DEFAULT_URL = "http://127.0.0.1:8000"
# A request may wait out a pause of any length, and the call that ends the pause must not queue behind it.
_TIMEOUT = httpx2.Timeout(None, connect=30)
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=100)


class AsyncClient(Calls):
    """`key` defaults to $TOKENWIRE_ADMIN_KEY. Pushes are uploaded, or go through the folder `weights_root`."""

    def __init__(
        self, url: str = _DEFAULT_URL, *, key: str | None = None, weights_root: str | os.PathLike[str] | None = None
    ) -> None:
        super().__init__(url, key, weights_root)
        self._http = httpx2.AsyncClient(timeout=_TIMEOUT, limits=_LIMITS)

    async def _send(self, method: str, url: str, **options: Any) -> httpx2.Response:
        return await self._http.request(method, url, **options)

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class _BlockingCalls(Calls):
    def __init__(self, url: str, key: str | None, weights_root: str | os.PathLike[str] | None) -> None:
        super().__init__(url, key, weights_root)
        self.http = httpx2.Client(timeout=_TIMEOUT, limits=_LIMITS)

    async def _send(self, method: str, url: str, **options: Any) -> httpx2.Response:
        return self.http.request(method, url, **options)


def _blocking(
    call: Callable[Concatenate[Calls, _P], Coroutine[Any, Any, _T]],
) -> Callable[Concatenate["Client", _P], _T]:
    """Runs a call to its end in one step. That takes no event loop, so it also works inside a running one."""

    @functools.wraps(call)
    def method(client: "Client", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            call(client._calls, *args, **kwargs).send(None)
        except StopIteration as end:
            return cast(_T, end.value)
        raise AssertionError(f"{call.__name__} awaited something other than the transport.")

    return method


class Client:
    """AsyncClient's methods, blocking. Threads may share one client."""

    def __init__(
        self, url: str = _DEFAULT_URL, *, key: str | None = None, weights_root: str | os.PathLike[str] | None = None
    ) -> None:
        self._calls = _BlockingCalls(url, key, weights_root)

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

    def session_url(self, session: str) -> str:
        """The base URL that keeps an OpenAI client's requests in this session."""
        return self._calls.session_url(session)

    def close(self) -> None:
        self._calls.http.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
