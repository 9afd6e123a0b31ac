"""Where a server will listen."""

from __future__ import annotations

import socket

from kvbus.errors import KVBusError, describe


def reserve(host: str, port: int, user: str) -> socket.socket:
    """Bound but not listening, this keeps the port from being drawn by anyone else."""
    reservation = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((host, port))
    except OSError as error:
        reservation.close()
        raise KVBusError(f"{user} can't have {host} port {port}: {describe(error)}") from None
    return reservation


def http_url(host: str, port: int) -> str:
    host = host.strip("[]")
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
