"""Memory that another process can map."""

from __future__ import annotations

import ctypes
import fcntl
import logging
import mmap
import os
import weakref

import numpy as np
from numpy.typing import NDArray

from kvbus import forks
from kvbus.errors import KVBusError, describe
from kvbus.layout.memory import bytes_at

log = logging.getLogger("kvbus")

HUGE_PAGE_BYTES = 2 << 20

# Linux's numbers. Pythons built for an old libc, such as conda's, lack these and memfd_create.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 1034, 2, 4
_PROT_NONE, _MAP_FIXED, _MADV_COLLAPSE = 0, 0x10, 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Segment:
    """A mapped memfd: shared memory that is passed as a descriptor and goes with its last user."""

    def __init__(self, fd: int, *, writable: bool) -> None:
        """Map `fd`, and own it from now on."""
        self.fd = fd
        weakref.finalize(self, os.close, fd).atexit = False
        # Require the seal: if its creator could shrink the file, a read here would be a SIGBUS.
        if not fcntl.fcntl(fd, _F_GET_SEALS) & _F_SEAL_SHRINK:
            raise KVBusError("the shared memory is not sealed against shrinking")
        self._around, self.bytes = _map_aligned(fd, writable)
        self.address: int = self.bytes.ctypes.data
        forks.private(self)
        forks.in_child(self._around, _blank)  # views of it may outlive this object

    def fileno(self) -> int:
        return self.fd

    def share_with_children(self) -> None:
        """Let a forked child keep it, which by default none does."""
        for part in (self, self._around):
            forks.in_child(part, lambda _: None)

    def use_huge_pages(self) -> None:
        """Commit a new segment now, in huge pages. Shared memory seldom gets them unasked."""
        whole = self.bytes.size - self.bytes.size % HUGE_PAGE_BYTES
        self.bytes[:whole:HUGE_PAGE_BYTES] = 0  # the kernel won't fill a range that is all hole
        self.bytes[whole :: mmap.PAGESIZE] = 0
        try:
            _checked(_libc.madvise(self.address, whole, _MADV_COLLAPSE))
        except OSError as error:
            log.warning(
                "the pool is not all in huge pages, which need Linux 6.1 and free memory (%s)",
                describe(error),
            )

    def release(self) -> None:
        """Give the pages back to the system. Every mapping stays valid, and reads zeros."""
        _checked(_libc.madvise(self.address, self.bytes.size, mmap.MADV_REMOVE))

    @classmethod
    def create(cls, label: str, size: int) -> Segment:
        try:
            fd = _checked(_libc.memfd_create(label.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))
            try:
                os.ftruncate(fd, size)
                fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
            except BaseException:
                os.close(fd)
                raise
            return cls(fd, writable=True)
        except (OSError, OverflowError) as error:
            raise KVBusError(f"can't allocate {size} shared bytes: {describe(error)}") from error


def check_can_map(nbytes: int) -> None:
    """Raise unless this process has the address space for a segment of that size."""
    try:
        mmap.mmap(-1, nbytes + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE, _PROT_NONE).close()
    except (OSError, OverflowError) as error:
        reason = f"can't map the peer's {nbytes} bytes ({describe(error)}); see `ulimit -v`"
        raise KVBusError(reason) from None


def _map_aligned(fd: int, writable: bool) -> tuple[mmap.mmap, NDArray[np.uint8]]:
    """Huge pages need an aligned address, so the file is laid over part of a larger mapping.

    The array keeps that mapping alive, and the file goes when it does.
    """
    size = os.fstat(fd).st_size
    around = mmap.mmap(-1, size + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE, _PROT_NONE)
    address = np.frombuffer(around, np.uint8).ctypes.data
    address += -address % HUGE_PAGE_BYTES
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    _checked(_libc.mmap(address, size, protection, mmap.MAP_SHARED | _MAP_FIXED, fd, 0))
    memory = bytes_at(address, size, around)
    if not writable:
        memory.flags.writeable = False
    return around, memory


def _blank(around: mmap.mmap) -> None:
    """Drop the file but keep its addresses, which are unmapped when `around` is collected."""
    address = np.frombuffer(around, np.uint8).ctypes.data
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    _checked(_libc.mmap(address, len(around), _PROT_NONE, flags, -1, 0))


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
