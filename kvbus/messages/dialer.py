"""Logs in to one NATS server, and knows which others there are to try."""

from __future__ import annotations

import asyncio
import ipaddress
import ssl
from collections import deque
from collections.abc import Callable
from typing import Any

import nats.errors

from kvbus.errors import BusError, describe
from kvbus.messages.access import Access, Server
from kvbus.messages.connection import Connection

CONNECT_S = 2.0
MIN_PAYLOAD_BYTES = 16 << 10
_MAX_ADVERTISED = 64


class Refused(BusError):
    """The server is up, but it refuses the login or kvbus can't use it."""


class _WrongCertificate(Refused):
    """The server's certificate did not pass for the name that was expected."""


class Dialer:
    """Makes connections to the configured servers, and to the cluster members that they advertise.

    `options` go to nats-py's `connect`, and `on_error` hears each connection's errors.
    """

    def __init__(
        self, access: Access, options: dict[str, Any], on_error: Callable[[Exception], None]
    ) -> None:
        self.connecting: Connection | None = None  # the one that is logging in
        self._access = access
        self._options = options
        self._on_error = on_error
        self._current = access.servers[0]
        self._advertised: dict[Server, str] = {}  # the name that its certificate should have

    async def dial(self, server: Server) -> tuple[Connection, asyncio.Event]:
        """A connection, and an event that is set when it closes. Raises BusError."""
        tls_name = self._advertised.get(server, server.host)
        try:
            connected = await self._log_in(server, tls_name)
        except _WrongCertificate:
            if tls_name == server.host:
                raise
            connected = await self._log_in(server, server.host)  # it may name the address itself
        self._current = server
        return connected

    def servers_after(self, lost: Connection) -> list[Server]:
        """Every known server, with the one that was just lost at the end.

        A cluster advertises its members by IP address, while their certificates usually have a
        DNS name. So, as in nats-py, such a member is checked against the name that led to it.
        """
        current = self._current
        first_name = self._advertised.get(current, current.host)
        for url in lost.discovered_servers:
            if url.hostname and url.port:
                server = Server(current.scheme, url.hostname, url.port)
                self._advertised.pop(server, None)  # the least recently advertised go first
                if server not in self._access.servers:
                    self._advertised[server] = first_name if _is_ip(server.host) else server.host
        self._advertised = dict(list(self._advertised.items())[-_MAX_ADVERTISED:])
        known = dict.fromkeys([*self._access.servers, *reversed(self._advertised)])
        return sorted(known, key=lambda server: server == current)

    async def _log_in(self, server: Server, tls_name: str) -> tuple[Connection, asyncio.Event]:
        client, hung_up, errors = Connection(), asyncio.Event(), deque[Exception](maxlen=1)

        async def on_error(error: Exception) -> None:
            errors.append(error)
            self._on_error(error)

        async def on_close() -> None:
            hung_up.set()

        self.connecting = client
        try:
            await client.connect(
                str(server),
                error_cb=on_error,
                closed_cb=on_close,
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                connect_timeout=CONNECT_S,  # type: ignore[arg-type]
                tls_hostname=tls_name,
                **self._access.login(),
                **self._options,
            )
            # An account's own payload limit follows the login's PONG, so wait for one more.
            await client.rtt(CONNECT_S)  # type: ignore[arg-type]
            if client.max_payload < MIN_PAYLOAD_BYTES:
                raise Refused(
                    f"its max_payload is {client.max_payload}, and kvbus needs {MIN_PAYLOAD_BYTES}"
                )
        except BaseException as error:
            await client.discard()
            if isinstance(error, Exception):  # a bad key raises whatever its library likes
                raise _as_bus_error(errors[0] if errors else error) from None
            raise
        finally:
            self.connecting = None
        return client, hung_up


def explain(error: BaseException) -> str:
    """An error of nats-py or of a socket, as one phrase."""
    if isinstance(error, nats.errors.SecureConnWantedError):
        return "TLS was asked for, and the server offers only plain text"
    if isinstance(error, asyncio.TimeoutError):
        return "no answer in time"
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    if isinstance(error, nats.errors.Error):
        return str(error).removeprefix("nats: ").strip("'")
    return describe(error)


def _as_bus_error(error: Exception) -> BusError:
    reason = explain(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        return _WrongCertificate(reason)
    bad_login = any(word in reason.lower() for word in ("authorization", "authentication"))
    return Refused(reason) if bad_login or isinstance(error, Refused) else BusError(reason)


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
