"""The tensors that a client has last pushed. They lie in a nameless temporary file, so they need no host memory."""

import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
import zstandard

Named = tuple[str, torch.Tensor]
Bytes = npt.NDArray[np.uint8]

# Small enough to stay in the processor's cache from its reading to its compression.
_PART_BYTES = 1 << 19


def bytes_of(tensor: torch.Tensor) -> Bytes:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


@dataclass
class Entry:
    name: str
    dtype: torch.dtype
    shape: torch.Size
    offset: int

    def fits(self, name: str, tensor: torch.Tensor) -> bool:
        return (name, tensor.dtype, tensor.shape) == (self.name, self.dtype, self.shape)


class LastPush:
    def __init__(self, config: str) -> None:
        self.config = config
        self.version = ""
        self.entries: list[Entry] = []
        self.size = 0
        self.is_whole = False
        self._compressor = zstandard.ZstdCompressor(level=1)

    def record(self, tensors: Iterable[Named]) -> Iterator[Named]:
        """Passes the tensors on. It gives up keeping them before they take half of the folder's free space."""
        keeping = True
        for name, tensor in tensors:
            if keeping:
                try:
                    self._append(name, tensor)
                except OSError:
                    keeping = False
            yield name, tensor
        self.is_whole = keeping and self.size > 0

    def replace(self, entry: Entry, new: Bytes) -> bytes | None:
        """Keeps a tensor's new bytes. Returns zstd of their XOR with the old, unless they are the same."""
        stream = self._compressor.compressobj(size=len(new))
        blob, changed = [], False
        buffer = np.empty(_PART_BYTES, np.uint8)
        for start in range(0, len(new), _PART_BYTES):
            part = new[start : start + _PART_BYTES]
            mask = buffer[: len(part)]
            self._read(entry.offset + start, mask)
            mask ^= part
            blob.append(stream.compress(mask.data))
            if mask.max():
                changed = True
                self._file.seek(entry.offset + start)
                self._file.write(part.data)
        return b"".join([*blob, stream.flush()]) if changed else None

    def tensors(self, count: int) -> Iterator[Named]:
        """The first so many."""
        for entry in self.entries[:count]:
            tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
            self._read(entry.offset, bytes_of(tensor))
            yield entry.name, tensor

    def _append(self, name: str, tensor: torch.Tensor) -> None:
        if self.size + 2 * tensor.nbytes > shutil.disk_usage(tempfile.gettempdir()).free:
            raise OSError("Too little space is left.")
        if not self.entries:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.raw.close)
        self._file.write(bytes_of(tensor).data)
        self._file.flush()
        self.entries.append(Entry(name, tensor.dtype, tensor.shape, self.size))
        self.size += tensor.nbytes

    def _read(self, offset: int, target: Bytes) -> None:
        self._file.seek(offset)
        self._file.readinto(target.data)
