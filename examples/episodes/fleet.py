"""A fleet on one machine: Redis, two workers and two gateways, behind a stand-in for a load balancer."""

import asyncio
import contextlib
import json
import random
import socket
import tempfile
import threading
from dataclasses import dataclass

HOST = "127.0.0.1"


@dataclass
class Fleet:
    url: str
    workers: list[asyncio.subprocess.Process]
    gateways: list[asyncio.subprocess.Process]


async def start(stack, *command, ready):
    """Returns the process, and the line of its log that says `ready`."""
    process = await asyncio.create_subprocess_exec(*map(str, command), stdout=asyncio.subprocess.PIPE)
    stack.push_async_callback(stop, process)
    async for line in process.stdout:
        if ready in line:
            # A process whose log nobody reads comes to a halt.
            stack.callback(asyncio.create_task(process.stdout.read()).cancel)
            return process, line
    raise RuntimeError(f"{' '.join(map(str, command))} ended before it was ready.")


async def stop(process):
    if process.returncode is None:
        process.kill()
    await process.wait()


async def forward(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


def balancer(ports):
    async def connect(reader, writer):
        for port in random.sample(ports, len(ports)):
            with contextlib.suppress(OSError):
                upstream_reader, upstream_writer = await asyncio.open_connection(HOST, port)
                await asyncio.gather(forward(reader, upstream_writer), forward(upstream_reader, writer))
                break
        writer.close()

    return asyncio.start_server(connect, HOST, 0)


@contextlib.asynccontextmanager
async def local_fleet(tokenwire, model):
    """`tokenwire` is the command, as a list."""
    async with contextlib.AsyncExitStack() as stack:
        root = stack.enter_context(tempfile.TemporaryDirectory())
        with socket.create_server((HOST, 0)) as free:
            redis = free.getsockname()[1]
        await start(stack, "redis-server", "--bind", HOST, "--port", redis, "--dir", root, ready=b"Ready to accept")

        async def pair(role, *flags):
            command = [*tokenwire, role, "--port", 0, "--checkpoint-dir", f"{root}/checkpoints", *flags]
            started = await asyncio.gather(*(start(stack, *command, ready=f"{role} ready".encode()) for _ in range(2)))
            return [process for process, _ in started], [json.loads(line)["port"] for _, line in started]

        workers, ports = await pair(
            "worker", "--model", model, "--enable-lora", "--threads", 1, "--kv-memory", "512MiB"
        )
        gateways, ports = await pair(
            "gateway",
            *(f"--worker={HOST}:{port}" for port in ports),
            f"--redis=redis://{HOST}:{redis}",
            "--chat-template=tools",
        )
        # It has a thread of its own, since a push blocks the trainer's event loop.
        loop = asyncio.new_event_loop()
        front = await asyncio.to_thread(loop.run_until_complete, balancer(ports))
        threading.Thread(target=loop.run_forever, daemon=True).start()
        stack.callback(loop.call_soon_threadsafe, front.close)
        yield Fleet(f"http://{HOST}:{front.sockets[0].getsockname()[1]}", workers, gateways)
