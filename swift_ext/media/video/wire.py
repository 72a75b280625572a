"""Messages between a process and its decoding process. Arrays travel beside the pickle, so they are not copied."""

from __future__ import annotations

import pickle
import socket
import struct
import time
from typing import Any


def send(channel: socket.socket, message: object, deadline: float | None = None) -> None:
    """`deadline` is on the `time.monotonic` clock. Past it, this and `receive` raise `TimeoutError`."""
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    parts = [memoryview(body), *(buffer.raw() for buffer in buffers)]
    sizes = struct.pack(f"={len(parts) + 1}Q", len(parts), *(part.nbytes for part in parts))
    for part in memoryview(sizes), *parts:
        _wait_until(channel, deadline)
        channel.sendall(part)


def receive(channel: socket.socket, deadline: float | None = None) -> Any:
    """The next message, or `EOFError` when the other end has gone."""
    (count,) = struct.unpack("=Q", _read(channel, 8, deadline))
    sizes = struct.unpack(f"={count}Q", _read(channel, 8 * count, deadline))
    body, *buffers = (_read(channel, size, deadline) for size in sizes)
    return pickle.loads(body, buffers=buffers)


def _read(channel: socket.socket, size: int, deadline: float | None) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        _wait_until(channel, deadline)
        count = channel.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return data


def _wait_until(channel: socket.socket, deadline: float | None) -> None:
    left = None if deadline is None else deadline - time.monotonic()
    if left is not None and left <= 0:
        raise TimeoutError
    channel.settimeout(left)
