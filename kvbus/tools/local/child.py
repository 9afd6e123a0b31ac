"""A worker object in a process of its own, called over pipes. It never outlives its parent.

Arguments travel as msgpack on a pipe, so no secret shows in a command line or the environment.
"""

from __future__ import annotations

import importlib
import inspect
import logging
import os
import queue
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import IO, Any

import msgspec

from kvbus.errors import KVBusError, describe
from kvbus.tools.local.process import OwnedProcess

_STOP_S = 5.0
# "-c" puts the working folder on the path, where anything might shadow an installed module.
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from kvbus.tools.local.child import serve; serve()"


class Child:
    """Builds `kind(**arguments)` in a new process, started through `prefix` if there is one.

    Calls are answered in order.
    """

    def __init__(
        self,
        name: str,
        kind: str,
        arguments: dict[str, Any],
        prefix: Sequence[str] = (),
        *,
        quiet: bool = False,
    ) -> None:
        self.name = name
        self._process = OwnedProcess(
            [*prefix, sys.executable, "-c", _BOOT, name, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if quiet else None,
            bufsize=0,
        )
        self.pid = self._process.pid
        self.begin(kind, arguments)

    def ready(self) -> None:
        """Wait until the worker is built. Call it before anything else."""
        self.result()

    def call(self, method: str, *args: Any) -> Any:
        self.begin(method, *args)
        return self.result()

    def begin(self, method: str, *args: Any) -> None:
        assert self._process.stdin is not None
        try:
            _write(self._process.stdin, [method, args])
        except BrokenPipeError:
            raise self._died() from None

    def result(self, timeout_s: float | None = None) -> Any:
        """The answer to the oldest call, or the next item if that call is a generator."""
        assert self._process.stdout is not None
        if not select.select([self._process.stdout], [], [], timeout_s)[0]:
            raise KVBusError(f"the {self.name} process did not answer in {timeout_s:g} s")
        answer = _read(self._process.stdout)
        if answer is None:
            raise self._died()
        if answer[0] == "error":
            raise KVBusError(answer[1])
        return answer[1]

    def items(self) -> Iterator[Any]:
        """What a generator method yields, which must not be None."""
        return iter(self.result, None)

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def wait(self, timeout_s: float) -> int:
        return self._process.wait(timeout_s)

    def stop(self) -> None:
        self._process.send_signal(signal.SIGCONT)
        try:
            if self._process.stdin and not self._process.stdin.closed:
                self._process.communicate(timeout=_STOP_S)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self._process.close()

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _died(self) -> KVBusError:
        return KVBusError(f"the {self.name} process died (exit status {self._process.wait()})")


def serve() -> None:
    """The child's main function."""
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # so that a library's print can't corrupt an answer
    logging.getLogger("kvbus").addHandler(logging.NullHandler())  # errors go to the parent
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
    workers: list[Any] = []
    threading.Thread(target=_listen, args=(calls, workers), daemon=True).start()
    while True:
        name, args = calls.get()
        try:
            result = None
            if workers:
                result = getattr(workers[0], name)(*args)
            else:
                workers.append(_build(name, *args))
            if inspect.isgenerator(result):
                for item in result:
                    _write(answers, ["ok", item])
                result = None
            _write(answers, ["ok", result])
        except BrokenPipeError:
            os._exit(1)
        except Exception as error:
            _write(answers, ["error", describe(error)])


def _build(kind: str, arguments: dict[str, Any]) -> Any:
    module, _, name = kind.partition(":")
    return getattr(importlib.import_module(module), name)(**arguments)


def _listen(calls: queue.SimpleQueue[Any], workers: list[Any]) -> None:
    """End the process when the parent is done, whatever the worker is busy with."""
    try:
        pipe = os.fdopen(0, "rb", buffering=0)
        while (call := _read(pipe)) is not None:
            calls.put(call)
        for worker in workers:
            worker.close()
    finally:
        os._exit(0)


def _write(pipe: IO[bytes], value: Any) -> None:
    body = msgspec.msgpack.encode(value)
    unsent = memoryview(len(body).to_bytes(8, "little") + body)
    while unsent:
        unsent = unsent[pipe.write(unsent) :]


def _read(pipe: IO[bytes]) -> Any:
    """The next value, or None at the end."""
    size = _read_exactly(pipe, 8)
    body = size and _read_exactly(pipe, int.from_bytes(size, "little"))
    return msgspec.msgpack.decode(body) if body else None


def _read_exactly(pipe: IO[bytes], size: int) -> bytes:
    parts = []
    while size and (part := pipe.read(size)):
        parts.append(part)
        size -= len(part)
    return b"" if size else b"".join(parts)
