"""A trial of the memory registrations that MoRI makes at first use, and aborts on if they fail.

It makes MoRI's own calls, with its access flags: `ibv_reg_mr`, or failing that a dma-buf.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from kvbus.errors import KVBusError, describe
from kvbus.transport.engines.engine import Region

_ACCESS = 0xF  # local write, and remote write, read and atomic
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, and then the arguments
    "ibv_get_device_list": (POINTER(c_void_p), c_void_p),
    "ibv_free_device_list": (None, c_void_p),
    "ibv_get_device_name": (c_char_p, c_void_p),
    "ibv_open_device": (c_void_p, c_void_p),
    "ibv_close_device": (c_int, c_void_p),
    "ibv_alloc_pd": (c_void_p, c_void_p),
    "ibv_dealloc_pd": (c_int, c_void_p),
    "ibv_reg_mr": (c_void_p, c_void_p, c_void_p, c_size_t, c_int),
    "ibv_reg_dmabuf_mr": (c_void_p, c_void_p, c_uint64, c_size_t, c_uint64, c_int, c_int),
    "ibv_dereg_mr": (c_int, c_void_p),
}
# int mori::application::TryExportDmabufFd(void *address, size_t size, uint64_t *offset)
_EXPORT_DMABUF = "_ZN4mori11application17TryExportDmabufFdEPvmPm"


class RegistrationTrial:
    """Registers regions on a NIC through libibverbs, and then deregisters them."""

    def __init__(self, mori_io: Any) -> None:
        try:
            self._verbs = ctypes.CDLL("libibverbs.so.1", use_errno=True)
        except OSError as error:
            raise KVBusError(f"MoRI needs libibverbs ({describe(error)})") from None
        for name, (result, *arguments) in _SIGNATURES.items():
            if (function := getattr(self._verbs, name, None)) is not None:
                function.restype, function.argtypes = result, arguments
        self._export: Any = None
        # Where either function is missing, MoRI can't use a dma-buf.
        with contextlib.suppress(OSError, AttributeError):
            if hasattr(self._verbs, "ibv_reg_dmabuf_mr"):
                path = Path(mori_io.mori_cpp.__file__).parents[1] / "libmori_application.so"
                self._export = ctypes.CDLL(str(path))[_EXPORT_DMABUF]
                self._export.argtypes = [c_void_p, c_size_t, POINTER(c_uint64)]

    def flaw(self, nic: str, regions: Sequence[Region]) -> str | None:
        """Why `nic` can't hold all of `regions` at once, or None if it can."""
        with contextlib.ExitStack() as undo:
            if (domain := undo.enter_context(self._domain(nic))) is None:
                return f"can't be opened by libibverbs ({_last_error()})"
            for region in regions:
                handle = self._verbs.ibv_reg_mr(domain, region.address, region.size, _ACCESS)
                reason = _last_error()
                if not (handle := handle or self._register_dmabuf(domain, region)):
                    hint = "" if region.on_host else "; it needs peer memory or dma-buf support"
                    return (
                        f"can't register {region.size} bytes at {region.address:#x} "
                        f"on {region.device} ({reason}{hint})"
                    )
                undo.callback(self._verbs.ibv_dereg_mr, handle)
        return None

    @contextlib.contextmanager
    def _domain(self, nic: str) -> Iterator[int | None]:
        """A protection domain on `nic`."""
        verbs, domain = self._verbs, None
        with contextlib.ExitStack() as undo:
            if listed := verbs.ibv_get_device_list(None):
                undo.callback(verbs.ibv_free_device_list, listed)
                devices = itertools.takewhile(bool, map(listed.__getitem__, itertools.count()))
                device = {verbs.ibv_get_device_name(d): d for d in devices}.get(nic.encode())
                ctypes.set_errno(0)
                if device and (opened := verbs.ibv_open_device(device)):
                    undo.callback(verbs.ibv_close_device, opened)
                    if domain := verbs.ibv_alloc_pd(opened):
                        undo.callback(verbs.ibv_dealloc_pd, domain)
            yield domain

    def _register_dmabuf(self, domain: int, region: Region) -> Any:
        if region.on_host or self._export is None:
            return None
        address, size, _ = region
        offset = c_uint64()
        if (fd := self._export(address, size, ctypes.byref(offset))) < 0:
            return None
        try:
            return self._verbs.ibv_reg_dmabuf_mr(domain, offset, size, address, fd, _ACCESS)
        finally:
            os.close(fd)


def _last_error() -> str:
    return os.strerror(code) if (code := ctypes.get_errno()) else "it has no driver for it"
