"""What the adapters for MoRI's two backends share: its descriptors, its writes and its errors."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kvbus.errors import KVBusError, describe
from kvbus.transport.engines.engine import Batch, Column, Region

# The fields of MoRI's EngineDesc, which it packs as a list.
_ENGINE_FIELDS = ("key", "node_id", "hostname", "host", "port", "pid")


class Call(NamedTuple):
    """The arguments of one `batch_write`: fragments between one pair of regions."""

    local_region: int
    remote_region: int
    local_offsets: list[int]
    remote_offsets: list[int]
    sizes: list[int]


def load() -> Any:
    try:
        return importlib.import_module("mori.io")
    except Exception as error:
        raise KVBusError(
            f"MoRI can't be loaded ({describe(error)}); it needs ROCm, and kvbus's [mori] extra"
        ) from None


def new_key() -> str:
    """A unique engine key. MoRI would match a reused one with its old, dead queue pairs."""
    return f"kvbus-{secrets.token_hex(8)}"


@contextlib.contextmanager
def doing(action: str) -> Iterator[None]:
    """Turns MoRI's exceptions into KVBusError, and keeps its words."""
    try:
        yield
    except KVBusError:
        raise
    except Exception as error:
        raise KVBusError(f"MoRI could not {action}: {error}") from None


# ---- Descriptors ----


def register(library: Any, engine: Any, region: Region) -> Any:
    memory = engine.register_memory(
        region.address, region.size, region.device_id, _location(library, region)
    )
    if not region.on_host and not memory.device_bus_id:
        engine.deregister_memory(memory)
        raise KVBusError(f"MoRI needs an AMD GPU, and ROCm doesn't know {region.device}")
    return memory


@contextlib.contextmanager
def unpacking() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise KVBusError(f"the peer's MoRI descriptor is garbled: {describe(error)}") from None


def unpack_peer(
    library: Any,
    engine: bytes,
    memories: Sequence[bytes],
    regions: Sequence[Region],
    **changes: str | int,
) -> tuple[Any, list[Any]]:
    """A peer's engine, with `changes` to its fields, and its memories, which must be `regions`."""
    fields = msgspec.msgpack.decode(engine, type=list)
    key = fields[0]
    for name, value in changes.items():
        fields[_ENGINE_FIELDS.index(name)] = value
    peer = library.EngineDesc.unpack(msgspec.msgpack.encode(fields))
    if any(getattr(peer, name) != value for name, value in changes.items()):
        raise KVBusError("its fields are not those that this MoRI packs")
    if len(memories) != len(regions):
        raise KVBusError(f"it has {len(memories)} regions, not {len(regions)}")
    unpacked = []
    for number, region in enumerate(regions):
        fields = msgspec.msgpack.decode(memories[number], type=list)
        owner, fields[0] = fields[0], peer.key
        memory = library.MemoryDesc.unpack(msgspec.msgpack.encode(fields))
        found = (owner, memory.id, memory.data, memory.size, memory.device_id, memory.loc)
        if found != (key, number, *region[:2], region.device_id, _location(library, region)):
            raise KVBusError(f"its region {number} is not the one that the peer announced")
        unpacked.append(memory)
    return peer, unpacked


def _location(library: Any, region: Region) -> Any:
    return library.MemoryLocationType.CPU if region.on_host else library.MemoryLocationType.GPU


# ---- Writes ----


def sizes_of(regions: Sequence[Region]) -> Column:
    return np.array([region.size for region in regions], np.int64)


def check_batch(batch: Batch, local_sizes: Column, remote_sizes: Column) -> None:
    """MoRI aborts on lists of unequal length, and its XGMI backend checks no bounds."""
    if {column.shape for column in batch} != {(batch.size.size,)} or not batch.size.size:
        raise KVBusError("a batch's columns must be equally long, and not empty")
    for region, offset, sizes in (
        (batch.local_region, batch.local_offset, local_sizes),
        (batch.remote_region, batch.remote_offset, remote_sizes),
    ):
        if not 0 <= region.min() <= region.max() < len(sizes):
            raise KVBusError("a fragment names a region that isn't registered")
        if batch.size.min() < 1 or offset.min() < 0 or (batch.size > sizes[region] - offset).any():
            raise KVBusError("a fragment is empty, or lies outside its region")


def cut(batch: Batch, most_fragments: int, stride: int) -> Iterator[Call]:
    """The batch as calls, whose fragments all start within `stride` bytes and are no longer."""
    _, local_region, local_offset, remote_region, remote_offset, size = batch
    if size.max() > stride:
        parts = -(-size // stride)
        row = np.repeat(np.arange(len(size)), parts)
        skipped = (np.arange(len(row)) - (np.cumsum(parts) - parts)[row]) * stride
        local_region, local_offset = local_region[row], local_offset[row] + skipped
        remote_region, remote_offset = remote_region[row], remote_offset[row] + skipped
        size = np.minimum(size[row] - skipped, stride)
    window = (np.cumsum(size) - size) // stride
    changes = np.flatnonzero(np.diff(local_region) | np.diff(remote_region) | np.diff(window)) + 1
    for start, stop in itertools.pairwise([0, *changes.tolist(), len(size)]):
        for first in range(start, stop, most_fragments):
            rows = slice(first, min(first + most_fragments, stop))
            columns = (column[rows].tolist() for column in (local_offset, remote_offset, size))
            yield Call(int(local_region[first]), int(remote_region[first]), *columns)


def post(engine: Any, local: Sequence[Any], remote: Sequence[Any], call: Call) -> Any:
    """Starts the call's writes, and returns their status, which must outlive them."""
    # One pair of regions in a call. Were a second pair to raise, MoRI's wrapper would drop the
    # first one's status with its writes in flight.
    (status,) = engine.batch_write(
        [local[call.local_region]],
        [call.local_offsets],
        [remote[call.remote_region]],
        [call.remote_offsets],
        [call.sizes],
        [engine.allocate_transfer_uid()],
    )
    return status


def check_status(status: Any) -> None:
    if status.Init():  # which it would stay for ever
        raise KVBusError("MoRI did not take the write")
    if status.Failed():
        raise KVBusError(f"MoRI could not write: {status.Message() or status.Code().name}")


def check_in_time(overdue: Callable[[], bool]) -> None:
    if overdue():
        raise KVBusError("MoRI did not finish a write in time")
