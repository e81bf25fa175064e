"""Calls to either client, with the result or the error as plain data."""

import asyncio
import dataclasses
import json
import pickle
import warnings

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
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            if asynchronous:
                async with tokenwire.AsyncClient(**server) as client:
                    value = await getattr(client, method)(*args, **options or {})
            else:
                with tokenwire.Client(**server) as client:
                    value = getattr(client, method)(*args, **options or {})
        except (tokenwire.TokenwireError, ValueError) as error:
            return failure(error)
    return {"value": plain(value), "warnings": [str(warning.message) for warning in caught]}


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
