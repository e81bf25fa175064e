"""Keeps a trainer's ranks in step while one of them talks to the server."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator

import torch.distributed as dist


async def on_first_rank(push: Callable[[], Awaitable[str]], tensors: Iterator[object]) -> str:
    """Runs `push`, which reads `tensors`, on rank 0. Every rank returns its result or raises its error."""
    if not (dist.is_available() and dist.is_initialized()):
        return await push()
    outcome: list[str | Exception] = [""]
    if dist.get_rank() == 0:
        try:
            outcome[0] = await push()
        except Exception as error:
            outcome[0] = error
    # Reading a sharded tensor is a collective, so all ranks read to the end, rank 0 also after a failure.
    deque(tensors, maxlen=0)
    dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
