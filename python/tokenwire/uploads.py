"""Sends files to a server that shares no disk with the trainer."""

import hashlib
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import quote

import httpx2

from .connection import Connection
from .errors import ServerError

Files = Iterable[tuple[str, bytes]]

_ATTEMPTS = 3
# What a proxy or a gateway answers when a file broke off on its way.
_BROKEN_OFF = (408, 502, 503, 504)


def upload_path(upload: str, last: str = "") -> str:
    return f"/weights/uploads/{quote(upload, safe='')}/{quote(last, safe='')}".rstrip("/")


@asynccontextmanager
async def upload(calls: Connection, files: Files, lora_name: str | None) -> AsyncIterator[str]:
    """Gives the path to commit to. The upload is removed afterwards, whatever has come of it."""
    with calls._blocking_twin() as blocking:
        opened = (await blocking._post("/weights/uploads", lora_name=lora_name))["id"]
        try:
            await send_files(blocking, opened, files)
        except BaseException:
            # Still blocking, since another upload may go on to read the same weights.
            await _remove(blocking, opened)
            raise
    try:
        yield upload_path(opened, "commit")
    finally:
        await _remove(calls, opened)


async def _remove(calls: Connection, upload: str) -> None:
    """Should this fail, the upload expires."""
    with suppress(ServerError, httpx2.TransportError):
        await calls._request("DELETE", upload_path(upload))


async def send_files(calls: Connection, upload: str, files: Files) -> None:
    """Blocks on either client, so that no other task can change the weights between two shards."""
    with calls._blocking_twin() as blocking:
        for name, content in files:
            checksum = {"sha256": hashlib.sha256(content).hexdigest()}
            await _put(blocking, upload_path(upload, name), params=checksum, content=content)
            # The next file is made before the loop lets go of this one.
            del content


async def _put(calls: Connection, path: str, **options: Any) -> None:
    for _ in range(_ATTEMPTS - 1):
        try:
            await calls._request("PUT", path, **options)
            return
        except httpx2.TransportError:
            pass
        except ServerError as error:
            if error.status not in _BROKEN_OFF and error.code != "bad_checksum":
                raise
    await calls._request("PUT", path, **options)
