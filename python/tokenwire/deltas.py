"""Uploads only what has changed since a client's last push, in slime's format."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np
import xxhash
from safetensors.numpy import save

from . import checkpoints
from .checkpoints import Checkpoint
from .connection import Connection
from .errors import ServerError
from .last_push import Bytes, LastPush, Named, bytes_of
from .uploads import upload

# The server has other weights than this client's last, as after a restart or another's push.
_OTHER_BASE = ("wrong_base", "bad_delta")
# After a delta that has saved less than half, as one of float32 weights does, so many pushes go whole.
_WHOLE_PUSHES = 16


class Commit(Protocol):
    async def __call__(self, path: str, *, base_version: str | None = None) -> str: ...


class _OtherTensorsError(Exception):
    """The tensors' names, order, types or shapes are not those of the last push."""


class _Delta:
    """A trainer's tensors can be read once. So each replaces its old one in `last`, where a whole push can find it."""

    def __init__(self, last: LastPush, tensors: Iterator[Named]) -> None:
        self.size = 0
        self._last = last
        self._rest = tensors
        self._taken = 0

    def files(self) -> Iterator[tuple[str, bytes]]:
        weight_map: dict[str, str] = {}
        checksums: dict[str, str] = {}
        for number, shard in enumerate(self._shards(checksums)):
            file = f"delta-{number:05}.safetensors"
            weight_map |= dict.fromkeys(shard, file)
            yield file, save(shard, metadata={name: checksums.pop(name) for name in shard})
            shard.clear()
        metadata = {"delta_encoding": "xor", "compression_format": "zstd", "checksum_format": "xxh3-128"}
        index = {"metadata": metadata, "weight_map": weight_map, "unchanged": checksums}
        yield "model.safetensors.index.json", json.dumps(index).encode()

    def whole(self) -> Iterator[Named]:
        return itertools.chain(self._last.tensors(self._taken), self._rest)

    def _shards(self, checksums: dict[str, str]) -> Iterator[dict[str, Bytes]]:
        shard: dict[str, Bytes] = {}
        sent = 0
        for entry, named in itertools.zip_longest(self._last.entries, self._rest):
            if entry is None or named is None or not entry.fits(*named):
                self._rest = itertools.chain([named] if named else [], self._rest)
                raise _OtherTensorsError
            new = bytes_of(named[1])
            checksums[entry.name] = xxhash.xxh3_128_hexdigest(new.data)
            blob = self._last.replace(entry, new)
            self._taken += 1
            if blob is None:
                continue
            shard[entry.name] = np.frombuffer(blob, np.uint8)
            self.size += len(blob)
            if self.size - sent >= checkpoints.SHARD_BYTES:
                yield shard
                shard, sent = {}, self.size
        if shard:
            yield shard


class Deltas:
    def __init__(self) -> None:
        # A push takes it away, and puts it back if it succeeds. So one beside it, or after a failure, goes whole.
        self._last: dict[None, LastPush] = {}
        self._whole_pushes = 0

    def forget(self) -> None:
        self._last.clear()

    async def push(self, calls: Connection, checkpoint: Checkpoint, commit: Commit) -> str:
        config = json.dumps(dict(checkpoint.config or {}), default=sorted)
        last = self._last.pop(None, None)
        tensors = checkpoint.tensors
        if last and last.config == config:
            delta = _Delta(last, tensors)
            try:
                async with upload(calls, delta.files(), None) as path:
                    last.version = await commit(path, base_version=last.version)
            except _OtherTensorsError:
                pass
            except ServerError as error:
                if error.code not in _OTHER_BASE:
                    raise
            else:
                if 2 * delta.size < last.size:
                    self._last[None] = last
                else:
                    self._whole_pushes = _WHOLE_PUSHES
                return last.version
            tensors = delta.whole()

        last = LastPush(config)
        self._whole_pushes -= 1
        if self._whole_pushes <= 0:
            tensors = last.record(tensors)
        async with upload(calls, replace(checkpoint, tensors=tensors).files(), None) as path:
            last.version = await commit(path)
        if last.is_whole:
            self._last[None] = last
        return last.version
