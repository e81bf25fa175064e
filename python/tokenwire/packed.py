"""Arrays as the server packs them: `{data, shape, dtype}`, with little-endian rows in base64."""

import base64
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray


def unpack(packed: dict[str, Any]) -> NDArray[Any]:
    # A bytearray, since torch does not take an array that is read-only.
    data = bytearray(base64.b64decode(packed["data"]))
    return np.frombuffer(data, np.dtype(packed["dtype"]).newbyteorder("<")).reshape(packed["shape"])


def pack_ids(rows: Any) -> dict[str, Any]:
    """Takes rows of token IDs as a tensor, an array, or lists of any lengths, which are filled with -1."""
    if hasattr(rows, "shape"):
        ids = np.asarray(rows.cpu() if hasattr(rows, "cpu") else rows)
    else:
        ids = np.full((len(rows), max(map(len, rows), default=0)), -1)
        for filled, row in zip(ids, rows, strict=True):
            filled[: len(row)] = [operator.index(token) for token in row]
    if ids.dtype.kind not in "iu" or (ids != ids.astype("<i4")).any():
        raise ValueError("Token IDs must be integers below 2^31.")
    return {"data": base64.b64encode(ids.astype("<i4").tobytes()).decode(), "shape": ids.shape, "dtype": "int32"}
