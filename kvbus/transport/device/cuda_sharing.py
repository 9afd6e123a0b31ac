"""NVIDIA GPU memory that processes share by a file descriptor.

The driver's virtual-memory calls count references: the memory lives until its last mapping, handle
and descriptor are gone. So a killed owner can't fault a process that still reads it, which CUDA's
older IPC handles allow. Nor do the two need to share a PID namespace.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import os
import uuid
from typing import Any

from kvbus import forks
from kvbus.errors import KVBusError, describe
from kvbus.transport.device.base import Allocation, SharedMemory


def identity(number: int) -> str:
    """The GPU's UUID, as nvidia-smi and CUDA_VISIBLE_DEVICES write it."""
    cu = _bindings()
    found = _call(cu.cuDeviceGetUuid, _call(cu.cuDeviceGet, number))
    return f"GPU-{uuid.UUID(bytes=bytes(found.bytes))}"


def create(number: int, nbytes: int) -> SharedMemory:
    """At most `nbytes` on this GPU, in whole units of the driver's."""
    cu = _bindings()
    by_descriptor = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    wanted = cu.CUmemAllocationProp()
    wanted.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    wanted.requestedHandleTypes = by_descriptor
    _locate(wanted.location, number)
    least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    nbytes -= nbytes % _call(cu.cuMemGetAllocationGranularity, wanted, least)
    with contextlib.ExitStack() as undo:
        handle = _call(cu.cuMemCreate, nbytes, wanted, 0)
        undo.callback(_call, cu.cuMemRelease, handle)
        fd = int(_call(cu.cuMemExportToShareableHandle, handle, by_descriptor, 0))
        undo.enter_context(forks.private(io.FileIO(fd)))
        os.set_inheritable(fd, False)
        return _map(number, handle, nbytes, fd, undo)


def map_from(number: int, fd: int, nbytes: int, owner: str) -> SharedMemory:
    """Let this GPU address what the GPU named `owner` has shared. It takes over `fd`."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(forks.private(io.FileIO(fd)))
        cu = _bindings()
        _check_reaches(number, owner)
        by_descriptor = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        handle = _call(cu.cuMemImportFromShareableHandle, fd, by_descriptor)
        undo.callback(_call, cu.cuMemRelease, handle)
        return _map(number, handle, nbytes, fd, undo)


def _check_reaches(number: int, owner: str) -> None:
    cu = _bindings()
    visible = {identity(other): other for other in range(_call(cu.cuDeviceGetCount))}
    if owner not in visible:
        raise KVBusError(
            f"decode can't see prefill's {owner}; list it in decode's CUDA_VISIBLE_DEVICES too"
        )
    pair = [_call(cu.cuDeviceGet, each) for each in (number, visible[owner])]
    if visible[owner] != number and not _call(cu.cuDeviceCanAccessPeer, *pair):
        raise KVBusError(f"decode's {identity(number)} has no peer access to prefill's {owner}")


def _map(
    number: int, handle: Any, nbytes: int, fd: int, undo: contextlib.ExitStack
) -> SharedMemory:
    cu = _bindings()
    address = int(_call(cu.cuMemAddressReserve, nbytes, 0, 0, 0))
    undo.callback(_call, cu.cuMemAddressFree, address, nbytes)
    _call(cu.cuMemMap, address, nbytes, 0, handle, 0)
    undo.callback(_call, cu.cuMemUnmap, address, nbytes)
    access = cu.CUmemAccessDesc()
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    _locate(access.location, number)
    _call(cu.cuMemSetAccess, address, nbytes, [access], 1)
    return SharedMemory(Allocation(address, nbytes), fd, undo.pop_all().close)


def _locate(location: Any, number: int) -> None:
    location.type = _bindings().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location.id = number


@functools.cache
def _bindings() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise KVBusError(
            f"cuda-bindings can't be imported ({describe(error)}): install kvbus's [cuda] extra"
        ) from None


def _call(function: Any, *args: Any) -> Any:
    code, *results = function(*args)
    if code != _bindings().CUresult.CUDA_SUCCESS:
        raise KVBusError(f"the GPU driver's {function.__name__} failed with {code.name}")
    return results[0] if results else None
