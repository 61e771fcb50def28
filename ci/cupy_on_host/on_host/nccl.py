"""NCCL's collectives. The ranks are processes of one machine, which meet in a temporary folder.

A collective runs as soon as it is queued, unlike other work: a peer may be waiting for it.
"""

import ctypes
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np

from on_host import driver
from on_host.driver import Array, enqueue, view
from on_host.library import (
    UNSUPPORTED,
    Handle,
    Int,
    Long,
    Pointer,
    handle_of,
    host,
    require,
    serves,
)

ID_BYTES = 128
SUM = 0  # ncclRedOp_t
# ncclDataType_t, in order.
DTYPES = [
    *map(np.dtype, ("i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8")),
    np.dtype(ml_dtypes.bfloat16),
]
MAX_SECONDS = 120
_ERROR_TEXT = ctypes.create_string_buffer(b"the stand-in has printed the reason")


class Communicator(Handle):
    def __init__(self, name: str, size: int, rank: int) -> None:
        super().__init__()
        self.name, self.size, self.rank, self._turn = name, size, rank, 0

    def exchange(self, call: str, own: bytes) -> list[bytes]:
        """What each rank brought. They must all be in the same `call`."""
        self._turn += 1
        for peer in range(self.size):
            draft = self._letter(self.rank, peer).with_suffix(".draft")
            draft.write_bytes(call.encode() + b"\n" + own)
            draft.replace(self._letter(self.rank, peer))
        brought, deadline = [], time.monotonic() + MAX_SECONDS
        for peer in range(self.size):
            letter = self._letter(peer, self.rank)
            while not letter.exists():
                require(time.monotonic() < deadline, f"rank {peer} never came to {call}")
                time.sleep(0.001)
            theirs, _, content = letter.read_bytes().partition(b"\n")
            letter.unlink()
            require(theirs.decode() == call, f"{call} met {theirs.decode()} on rank {peer}")
            brought.append(content)
        return brought

    def _letter(self, sender: int, receiver: int) -> Path:
        return Path(tempfile.gettempdir(), f"nccl-{self.name}-{self._turn}-{sender}-{receiver}")


@serves("ncclGetErrorString")
def error_string(status: Int) -> int:
    return ctypes.addressof(_ERROR_TEXT)


@serves("ncclGetUniqueId")
def unique_id(result: Pointer) -> None:
    host(result, f"V{ID_BYTES}")[0] = os.urandom(ID_BYTES)


@serves("ncclCommInitRankConfig")
def start(
    result: Pointer, size: Int, rank: Int, config: Pointer, _r8: Long, _r9: Long, name: Long
) -> None:
    """The id is passed by value, and so on the stack, where the seventh word is its start."""
    require(0 <= rank < size, f"there is no rank {rank} of {size}")
    communicator = Communicator(f"{name % 2**64:x}", size, rank)
    cards = communicator.exchange(f"a start of {size} ranks", bytes([driver.current_card()]))
    require(len(set(cards)) == size, "two ranks use one card")
    host(result, np.intp)[0] = communicator.number


def _collective(
    call: str, number: int, stream: int, send: int, count: int, kind: int,
    receive: Callable[[Array], None],
) -> None:  # fmt: skip
    communicator, dtype = handle_of(number, Communicator), DTYPES[kind]

    @enqueue(stream, at_once=True)
    def run() -> None:
        own = view(send, dtype, [count]).tobytes()
        parts = communicator.exchange(f"{call} of {count} {dtype}", own)
        receive(np.stack([np.frombuffer(part, dtype) for part in parts]))


@serves("ncclAllReduce")
def all_reduce(
    send: Pointer, to: Pointer, count: Long, kind: Int, op: Int, number: Pointer, stream: Pointer
) -> None:
    require(op == SUM, "the stand-in only sums", UNSUPPORTED)

    def receive(parts: Array) -> None:
        view(to, parts.dtype, [count])[:] = parts.sum(0, parts.dtype)

    _collective("a sum", number, stream, send, count, kind, receive)


@serves("ncclBroadcast")
def broadcast(
    send: Pointer, to: Pointer, count: Long, kind: Int, root: Int, number: Pointer, stream: Pointer
) -> None:
    def receive(parts: Array) -> None:
        view(to, parts.dtype, [count])[:] = parts[root]

    own = send if handle_of(number, Communicator).rank == root else to
    _collective(f"a broadcast from {root}", number, stream, own, count, kind, receive)


@serves("ncclAllGather")
def all_gather(
    send: Pointer, to: Pointer, count: Long, kind: Int, number: Pointer, stream: Pointer
) -> None:
    def receive(parts: Array) -> None:
        view(to, parts.dtype, [parts.size])[:] = parts.ravel()

    _collective("a gathering", number, stream, send, count, kind, receive)
