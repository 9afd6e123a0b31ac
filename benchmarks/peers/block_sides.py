"""The machine's limits: one contiguous block, through a copy or through a plain TCP stream."""

from __future__ import annotations

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import kvbus
from benchmarks.peers.meter import Sample, metered
from kvbus.services import devices


class _Block:
    def __init__(self, nbytes: int) -> None:
        self._words = np.ones(nbytes // 8, np.uint64)
        self._ramp = np.arange(len(self._words), dtype=np.uint64)

    def fill(self, room: int) -> None:
        np.bitwise_xor(self._ramp, np.uint64(room), out=self._words)

    def _check(self, words: np.ndarray, room: int) -> None:
        words ^= np.uint64(room)
        if not np.array_equal(words, self._ramp):
            raise kvbus.KVBusError("the block arrived with wrong bytes")

    def close(self) -> None:
        pass


class Memcpy(_Block):
    def __init__(self, nbytes: int, threads: int) -> None:
        super().__init__(nbytes)
        self._copy = np.ones_like(self._words)
        self._parts = [np.array_split(words, threads) for words in (self._copy, self._words)]
        self._threads = ThreadPoolExecutor(threads)

    def transfer(self, room: int) -> Sample:
        self.fill(room)
        sample = metered([os.getpid()], lambda: list(self._threads.map(np.copyto, *self._parts)))
        self._check(self._copy, room)
        return sample


class DeviceCopy:
    """One contiguous copy from prefill's device to decode's, in one process."""

    def __init__(self, nbytes: int, source: str, target: str) -> None:
        self._devices = devices.find(target), devices.find(source)
        self._ramp = self._devices[1].upload(np.arange(nbytes // 8))
        self._copy = self._devices[0].upload(np.ones(nbytes // 8, np.int64))
        self._expected = self._devices[0].upload(np.arange(nbytes // 8))

    def transfer(self, room: int) -> Sample:
        words = self._ramp ^ room

        def copy() -> None:
            self._copy[...] = words
            self._synchronize()

        self._synchronize()
        sample = metered([os.getpid()], copy)
        if not (self._copy == self._expected ^ room).all():
            raise kvbus.KVBusError("the block arrived with wrong bytes")
        return sample

    def close(self) -> None:
        pass

    def _synchronize(self) -> None:
        for device in self._devices:
            device.synchronize()


class StreamSender(_Block):
    def connect(self, port: int) -> None:
        self._sock = socket.create_connection(("127.0.0.1", port))
        self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send_when_asked(self) -> None:
        self._sock.recv(1)
        self._sock.sendall(self._words.data)


class StreamReceiver(_Block):
    def listen(self) -> int:
        self._listener = socket.create_server(("127.0.0.1", 0))
        return int(self._listener.getsockname()[1])

    def accept(self) -> None:
        with self._listener:
            self._sock = self._listener.accept()[0]

    def receive(self, room: int, pids: list[int]) -> Sample:
        sample = metered(pids, self._drain)
        self._check(self._words, room)
        return sample

    def _drain(self) -> None:
        self._sock.send(b"\0")
        rest = self._words.data.cast("B")
        while rest:
            if not (count := self._sock.recv_into(rest)):
                raise kvbus.KVBusError("the plain TCP stream ended early")
            rest = rest[count:]
