"""The iterator of batches, the client's version guard, and the example that trains asynchronously."""

import asyncio
import time
import zlib

import httpx2
import train
import train_async
from fleet import local_fleet
from openai import AsyncOpenAI

import tokenwire

from .client import failure, plain
from .reference import loaded


def take_in_turn(server, prefix):
    """What two trainers see of three finished groups, each of one episode."""
    seen = {}
    with tokenwire.Client(**server) as client:

        def take(**options):
            return client.take_batches(prefix, group_size=1, groups=1, timeout=0, **options)

        try:
            with take() as batches:
                seen["failed_on"] = plain(next(batches))
                raise FloatingPointError
        except FloatingPointError:
            pass
        with take(lease_seconds=2) as batches:
            seen["slow"] = next(batches).group_names
            time.sleep(2.2)
            with take() as others:
                seen["meanwhile"] = [batch.group_names for batch in others]
        seen["left"] = client.list_sessions(prefix)
    return seen


def guarded_calls(server, model):
    """For each label that is pushed, how calls end once the server has gone back to its starting label."""
    reports = []
    weights = loaded(model)
    for label in (9000, "named"):
        with tokenwire.Client(**server) as client:
            client.push_weights(weights, version=label, probe=False)
            report = {"before": client.generate([[5]], max_tokens=1)[0].weight_versions[0].version}
            client.update_session("guarded", group="g")
            report["pin"] = client.list_sessions("guarded")[0].get("min_weight_version")
            client.delete_sessions("guarded")
            headers = {"authorization": f"Bearer {server['key']}"}
            httpx2.post(f"{server['url']}/update_weight_version", json={"new_version": "default"}, headers=headers)
            for method in ("generate", "score"):
                try:
                    getattr(client, method)([[5, 6]])
                except tokenwire.ServerError as error:
                    report[method] = failure(error)
            reports.append(report)
    return reports


async def overtaken_call(server, model):
    """The version that answers a request which waited while its own client pushed another label."""
    weights = loaded(model)
    async with tokenwire.AsyncClient(**server) as client:
        await client.push_weights(weights, version="earlier", probe=False)
        await client.pause()
        waiting = asyncio.create_task(client.generate([[5]], max_tokens=1))
        await client.push_weights(weights, version="later", probe=False)
        await client.resume()
        return (await waiting)[0].weight_versions[0].version


async def async_example(command, model):
    batches = []
    async with (
        local_fleet(command, model) as fleet,
        tokenwire.AsyncClient(fleet.url) as client,
        AsyncOpenAI(base_url=fleet.url, api_key="none") as sdk,
    ):
        await train_async.train(
            client,
            sdk,
            train.policy(model),
            2,
            0.01,
            lambda _, batch: batches.append({"groups": batch.group_names, "staleness": batch.staleness}),
            lambda _, text: zlib.crc32(text.encode()) % 8,
        )
        return {"batches": batches, "left": await client.list_sessions()}
