"""Trains agent.py without waiting for its episodes, while a gateway and a worker are killed. See docs/training.md."""

import argparse
import asyncio
import json
import shlex
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import agent
import httpx2
import openai
import torch
from fleet import local_fleet
from train import ADAPTER, GROUP_SIZE, GROUPS, Boxes, backward, policy, score

import tokenwire

SNAPSHOT = "untrained"
# The agents run this many steps ahead of the trainer, which keeps their episodes from growing stale.
STEPS_AHEAD = 1
QUESTIONS = 8


async def insist(call, *args, **options):
    """Repeats a call that is safe to repeat, since its gateway may die."""
    for _ in range(20):
        try:
            return await call(*args, **options)
        except httpx2.TransportError:
            await asyncio.sleep(0.5)
    return await call(*args, **options)


async def play(server, sdk, session, question, reward, **settings):
    """Plays one episode, from the start again if its gateway dies. Returns its reward."""
    while True:
        key = await insist(server.update_session, session, group=question, **settings)
        world = Boxes(question)
        try:
            client = sdk.with_options(base_url=server.session_url(session), api_key=key, max_retries=0)
            value = reward(world, await agent.answer(client, world.question, world.open))
        except openai.APIConnectionError:
            await insist(server.delete_sessions, session)
        else:
            await insist(server.update_session, session, reward=value, closed=True)
            return value


async def roll_out(server, sdk, prefix, groups, room, reward):
    """Plays each group as soon as the trainer has made room for it."""

    async def group(number):
        await room.acquire()
        sessions = [f"{prefix}{number}/{episode}/" for episode in range(GROUP_SIZE)]
        pins = {"model": ADAPTER, "sampling": {"temperature": 1}}
        await asyncio.gather(*(play(server, sdk, session, str(number), reward, **pins) for session in sessions))

    await asyncio.gather(*map(group, range(groups)))


def step(model, optimizer, batch):
    for group in batch.groups.unique():
        backward(model, batch, batch.groups == group)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


async def train(server, sdk, model, steps, learning_rate, report, reward=score):
    """Calls `report` with each step's number and batch."""
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=learning_rate)
    prefix = f"{uuid.uuid4().hex}/"
    room = asyncio.Semaphore(GROUPS * (1 + STEPS_AHEAD))
    trained = []
    # Always the same thread, since the allocator keeps what a step has freed for the thread that used it.
    trainer = ThreadPoolExecutor(1)
    first = int(await server.push_adapter(ADAPTER, model))

    async def learn():
        async with server.take_batches(prefix, group_size=GROUP_SIZE, groups=GROUPS) as batches:
            for number in range(1, steps + 1):
                batch = await anext(batches)
                # On a thread, so that the agents go on.
                await asyncio.wrap_future(trainer.submit(step, model, optimizer, batch))
                await insist(server.push_adapter, ADAPTER, model, version=first + number)
                trained.extend(batch.group_names)
                for _ in range(GROUPS):
                    room.release()
                report(number, batch)

    await asyncio.gather(learn(), roll_out(server, sdk, prefix, steps * GROUPS, room, reward))
    assert sorted(map(int, trained)) == list(range(steps * GROUPS)), f"A group was lost or trained twice: {trained}"


async def evaluate(server, sdk, model):
    """The mean reward of greedy episodes, on boxes that no training episode had."""
    prefix = f"{uuid.uuid4().hex}/"
    pins = {"model": model, "sampling": {"temperature": 0}}
    rewards = await asyncio.gather(
        *(play(server, sdk, f"{prefix}{number}/", f"test {number}", score, **pins) for number in range(QUESTIONS))
    )
    await server.delete_sessions(prefix)
    return sum(rewards) / QUESTIONS


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokenwire", default="node dist/cli/main.js", help="the command that starts the fleet's parts"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    args = parser.parse_args()
    model = policy(args.model)

    async with (
        local_fleet(shlex.split(args.tokenwire), args.model) as fleet,
        tokenwire.AsyncClient(fleet.url) as server,
        openai.AsyncOpenAI(api_key="none", base_url=fleet.url) as sdk,
    ):
        victims = {args.steps // 4: ("gateway", fleet.gateways[0]), args.steps // 2: ("worker", fleet.workers[0])}
        start = time.monotonic()

        def report(number, batch):
            line = {"reward": round(batch.rewards.mean().item(), 3), "staleness": max(batch.staleness)}
            if number in victims:
                line["killing"], process = victims[number]
                # A moment later the next episodes are under way.
                asyncio.get_running_loop().call_later(1, process.kill)
            print(
                json.dumps({**line, "groups": batch.group_names, "seconds": round(time.monotonic() - start)}),
                flush=True,
            )

        await server.create_snapshot(SNAPSHOT)
        await train(server, sdk, model, args.steps, args.learning_rate, report)
        print(json.dumps({name: await evaluate(server, sdk, name) for name in (SNAPSHOT, ADAPTER)}))


if __name__ == "__main__":
    asyncio.run(main())
