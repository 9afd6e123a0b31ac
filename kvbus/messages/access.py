"""Where NATS is and how to log in. Nothing here prints a secret."""

from __future__ import annotations

import importlib.util
import os
import re
import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from nats.aio.client import RawCredentials

from kvbus.errors import BusError, UsageError, describe


class Server(NamedTuple):
    """A NATS server's address, without the login that its URL may have had."""

    scheme: str
    host: str
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"


@dataclass(frozen=True)
class Access:
    """The NATS servers to try, and the credentials and TLS settings for all of them."""

    servers: tuple[Server, ...]
    options: dict[str, Any] = field(repr=False)  # for nats-py's connect()
    creds_file: str | None = field(default=None, repr=False)

    @classmethod
    def parse(
        cls,
        urls: str,
        *,
        token: str | None = None,
        user: str | None = None,
        password: str | None = None,
        nkey_file: str | None = None,
        creds_file: str | None = None,
        ca_file: str | None = None,
        cert_file: str | None = None,
        key_file: str | None = None,
    ) -> Access:
        """Check the options, and read the files that they name. Raises UsageError."""
        servers = []
        for url in _split_urls(urls):
            server, name, secret = _parse_url(url)
            servers.append(server)
            if secret is not None:
                user, password = user or name, password or secret
            elif name:
                token = token or name
        if (user is None) != (password is None):
            raise UsageError("nats_user and nats_password go together")
        options: dict[str, Any] = {"token": token, "user": user, "password": password}
        if nkey_file:
            options["nkeys_seed_str"] = _read_key("nats_nkey", nkey_file, "SU").strip()
        if creds_file:
            _read_creds(creds_file)
        if ca_file or cert_file or key_file or any(server.scheme == "tls" for server in servers):
            options["tls"] = _tls_context(ca_file, cert_file, key_file)
        return cls(tuple(servers), options, creds_file)

    def login(self) -> dict[str, Any]:
        """Arguments for nats-py's `connect`, with the credentials file as it is now.

        So a renewed file is picked up. nats-py could read it too, but spins on a half-written one.
        """
        if not self.creds_file:
            return self.options
        return {**self.options, "user_credentials": _read_creds(self.creds_file)}

    def __str__(self) -> str:
        return ", ".join(map(str, self.servers))

    def local_address(self) -> str:
        """The address of this host that reaches NATS. Nothing is sent."""
        _, host, port = self.servers[0]
        try:
            family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
        except (OSError, UnicodeError) as error:
            raise BusError(f"can't reach NATS at {self}: {describe(error)}") from None


def _split_urls(urls: str) -> list[str]:
    """Split at commas and spaces, except inside a login, where a password may hold a comma.

    A host without a scheme takes the scheme before it, as in `tls://a:4222,b:4222`.
    """
    found = []
    for group in re.split(r"[,\s](?=\w+://)", urls.strip(", \t\r\n")):
        scheme, rest = group.split("://", 1) if "://" in group else ("nats", group)
        login, at, hosts = rest.rpartition("@")
        listed = hosts.replace(",", " ").split() or [""]
        found += [f"{scheme}://{login}{at}{host}" for host in listed]
    return found


def _parse_url(url: str) -> tuple[Server, str | None, str | None]:
    """The server, then the URL's user or token, then its password."""
    try:
        parts = urlsplit(url)
        plain = parts.path in ("", "/") and not parts.query and not parts.fragment
        if plain and parts.hostname and parts.scheme in ("nats", "tls"):
            name, secret = (part and unquote(part) for part in (parts.username, parts.password))
            return Server(parts.scheme, parts.hostname, parts.port or 4222), name, secret
    except ValueError:
        pass
    # The URL is not repeated, because there is no telling which part of a broken one is secret.
    raise UsageError(
        "nats must be one or more URLs like nats://host:4222 or tls://host:4222, joined by commas, "
        "with any special characters in credentials percent-encoded"
    )


def _read_creds(path: str) -> RawCredentials:
    text = _read_key("nats_creds", path, "BEGIN NATS USER JWT", "BEGIN USER NKEY SEED")
    return RawCredentials("".join(f"{line.strip()}\n" for line in text.splitlines()))


def _read_key(option: str, path: str, *markers: str) -> str:
    if importlib.util.find_spec("nkeys") is None:
        raise UsageError(f"{option} needs kvbus's [nkeys] extra, which is not installed")
    try:
        text = Path(os.path.expanduser(path)).read_text("utf-8-sig", errors="replace")
    except OSError as error:  # the path isn't named: it may be the key itself, given by mistake
        raise UsageError(f"can't read the file that {option} names: {describe(error)}") from None
    if not all(marker in text for marker in markers):
        raise UsageError(f"the file that {option} names holds no NATS user key")
    return text


def _tls_context(ca: str | None, cert: str | None, key: str | None) -> ssl.SSLContext:
    if key and not cert:
        raise UsageError("nats_tls_key needs nats_tls_cert")
    ca, cert, key = (path and os.path.expanduser(path) for path in (ca, cert, key))
    option = "nats_tls_ca"
    try:
        context = ssl.create_default_context(cafile=ca)
        option = "nats_tls_cert and nats_tls_key"
        if cert:
            context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise UsageError(f"can't load {option}: {describe(error)}") from None
    return context
