"""A TCP relay on loopback that a test can pause, throttle, corrupt or reset."""

import contextlib
import socket
import struct
import threading
import time


class Valve:
    """Put it between decode and a prefill rank's listener with `prefill_options`.

    It listens on another loopback address, at the port that prefill is then told to use.
    """

    def __init__(self):
        self.allowance = float("inf")  # bytes that may still pass from prefill to decode
        self.flip_at = -1  # how many bytes pass before one has a bit flipped
        self.bytes_per_s = None
        self.throttled_s = 0.0
        self._changed = threading.Condition()
        self._sockets = []
        # Bound but not listening: it keeps the port from others, and lets prefill share it.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.port = self._reserved.getsockname()[1]
        self._listener = socket.create_server(("127.0.0.2", self.port))
        self.prefill_options = {
            "transports": ["tcp"],
            "port": self.port,
            "advertise_host": "127.0.0.2",
        }
        threading.Thread(target=self._accept, daemon=True).start()

    def allow(self, nbytes):
        with self._changed:
            self.allowance = nbytes
            self._changed.notify_all()

    def open(self):
        self.allow(float("inf"))

    def reset(self):
        sockets, self._sockets = self._sockets, []
        for sock in sockets:
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                sock.shutdown(socket.SHUT_RDWR)
            sock.close()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._reserved.close()
        self.reset()
        self.open()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(("127.0.0.1", self.port))
                self._sockets += [near, far]
                for job in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._relay, args=job, daemon=True).start()

    def _relay(self, source, target, metered):
        with contextlib.suppress(OSError):
            while data := source.recv(64 << 10):
                if metered:
                    data = bytearray(data)
                    if 0 <= self.flip_at < len(data):
                        data[self.flip_at] ^= 4
                    self.flip_at -= len(data)
                while data:
                    count = self._admit(len(data)) if metered else len(data)
                    target.sendall(data[:count])
                    data = data[count:]
            target.shutdown(socket.SHUT_WR)

    def _admit(self, wanted):
        with self._changed:
            self._changed.wait_for(lambda: self.allowance > 0)
            count = int(min(wanted, self.allowance))
            self.allowance -= count
        if self.bytes_per_s:
            started = time.monotonic()
            time.sleep(count / self.bytes_per_s)
            self.throttled_s += time.monotonic() - started
        return count
