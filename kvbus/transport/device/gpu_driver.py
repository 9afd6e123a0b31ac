"""The few driver calls that torch does not offer. NVIDIA's and AMD's differ only in name."""

from __future__ import annotations

import ctypes
from typing import Any

from kvbus.errors import KVBusError

_CAPTURE_RELAXED = 2
_STREAM_NON_BLOCKING = 1  # it does not wait for the default stream, nor that for it
_HIGH_PRIORITY = -1


class GpuDriver:
    """ctypes bindings to the CUDA or HIP driver, for one GPU."""

    def __init__(self, torch: Any, number: int) -> None:
        self._context: ctypes.c_void_p | None = None
        if torch.version.hip:
            # A symbol is also sought in a library's dependencies, so this finds torch's own HIP.
            self._prefix, self._library = "hip", ctypes.CDLL(torch._C.__file__)
            return
        self._prefix, self._library = "cu", ctypes.CDLL("libcuda.so.1")
        device, self._context = ctypes.c_int(), ctypes.c_void_p()
        self._call("Init", 0)
        self._call("DeviceGet", ctypes.byref(device), number)
        self._call("DevicePrimaryCtxRetain", ctypes.byref(self._context), device)

    def enter(self) -> None:
        """Prepare the calling thread, for torch and for libraries such as UCX that ask the driver.

        While a graph is captured on any thread, a wait or an allocation on another one breaks that
        capture, unless the other thread's mode is relaxed.
        """
        if self._context is not None:
            self._call("CtxSetCurrent", self._context)
        self._call("ThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_CAPTURE_RELAXED)))

    def new_stream(self) -> int:
        stream = ctypes.c_void_p()
        self._call(
            "StreamCreateWithPriority", ctypes.byref(stream), _STREAM_NON_BLOCKING, _HIGH_PRIORITY
        )
        return stream.value or 0

    def _call(self, name: str, *args: Any) -> None:
        if code := getattr(self._library, self._prefix + name)(*args):
            raise KVBusError(f"the GPU driver's {self._prefix}{name} failed with code {code}")
