"""Calls to either client, with the result or the error as plain data."""

import asyncio
import dataclasses
import json
import pickle
from unittest import mock

import tokenwire


def plain(value):
    def encode(item):
        return item.tolist() if hasattr(item, "tolist") else dataclasses.asdict(item)

    return json.loads(json.dumps(value, default=encode), parse_constant=str)


def failure(error):
    error = pickle.loads(pickle.dumps(error))
    return {"error": type(error).__name__, "text": str(error), **vars(error)}


async def call(server, method, args=(), options=None, asynchronous=False):
    """The blocking client also runs inside an event loop here, as it would in a notebook."""
    try:
        if asynchronous:
            async with tokenwire.AsyncClient(**server) as client:
                return {"value": plain(await getattr(client, method)(*args, **options or {}))}
        with tokenwire.Client(**server) as client:
            return {"value": plain(getattr(client, method)(*args, **options or {}))}
    except (tokenwire.TokenwireError, ValueError) as error:
        return failure(error)


def batch_of_export(export, **options):
    """What fetch_batch makes of a server's reply."""
    with mock.patch("tokenwire.calls.Calls.export_sessions", return_value=[export]):
        return asyncio.run(call({}, "fetch_batch", [""], options))


async def resume_behind_requests(server, count):
    """Resumes through the client that also has `count` requests waiting."""
    async with tokenwire.AsyncClient(**server) as client:
        await client.pause()
        waiting = [asyncio.create_task(client.generate([[5, 6]], max_tokens=1)) for _ in range(count)]
        await asyncio.sleep(0)
        await client.resume()
        return [len(sample.token_ids) for [sample] in await asyncio.gather(*waiting)]


def method_names():
    def public(client):
        return sorted(name for name in dir(client) if not name.startswith("_"))

    return {"blocking": public(tokenwire.Client), "asynchronous": public(tokenwire.AsyncClient)}
