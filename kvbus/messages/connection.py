"""One connection to one NATS server. Every private name of nats-py that kvbus uses is here.

nats-py's public calls lack three things: a publish that reaches the socket at once, a close that
always ends, and the payload limit of the account that logged in. So pyproject.toml caps its
version, and `check_nats_py` refuses, at start, a release that has renamed what is used.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib.metadata
from typing import Any

from nats.aio import transport
from nats.aio.client import Client
from nats.aio.subscription import Subscription

from kvbus.errors import BusError

_CLOSE_S = 2.0
_TASKS = ("_reading_task", "_flusher_task", "_ping_interval_task")


def check_nats_py() -> None:
    """Raise BusError if the installed nats-py lacks a private name that `Connection` uses."""
    try:
        client = Client()
        for name in (*_TASKS, "_transport", "_subs", "_max_payload", "_process_info"):
            getattr(client, name)
        _ = transport.TcpTransport()._io_writer  # type: ignore[no-untyped-call]
        _ = Subscription(client)._wait_for_msgs_task
    except (AttributeError, TypeError) as error:
        raise BusError(
            f"kvbus can't use nats-py {importlib.metadata.version('nats-py')} ({error}); "
            "install one that it was tested with: pip install 'nats-py>=2.17,<2.18'"
        ) from None


class Connection(Client):
    """A nats-py client that is connected once, and thrown away when it fails."""

    def publish_now(self, subject: str, data: bytes) -> bool:
        """Write a message straight to the socket, which saves nats-py's two task switches.

        Returns False, with nothing written, if earlier data still waits to go out.
        """
        writer = self._writer
        if writer is None or writer.is_closing():
            return False
        if self.pending_data_size or writer.transport.get_write_buffer_size():
            return False
        writer.write(b"PUB %b %d\r\n%b\r\n" % (subject.encode(), len(data), data))
        return True

    def fileno(self) -> int | None:
        """The socket's descriptor, or None if it has none."""
        writer = self._writer
        if writer is None or writer.is_closing():
            return None
        sock = writer.get_extra_info("socket")
        return sock.fileno() if sock is not None and sock.fileno() >= 0 else None

    async def discard(self) -> None:
        """Drop the socket and end every task, whatever state the server is in.

        nats-py's own `close` waits for a write buffer that a frozen server never empties. On a
        socket that was reset it raises halfway, and leaves its tasks behind.
        """
        if writer := self._writer:
            writer.transport.abort()
        self._transport = None
        tasks = [getattr(self, name) for name in _TASKS]
        tasks += [subscription._wait_for_msgs_task for subscription in self._subs.values()]
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self.close(), _CLOSE_S)
        for task in filter(None, tasks):
            task.cancel()
            task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())

    @property
    def _writer(self) -> asyncio.StreamWriter | None:
        return getattr(self._transport, "_io_writer", None)

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        """Take the payload limit from every INFO, where nats-py reads only the first.

        An account's or a user's own limit comes in a second INFO, after the login.
        """
        self._max_payload = info.get("max_payload", self._max_payload)
        await super()._process_info(info, initial_connection)
