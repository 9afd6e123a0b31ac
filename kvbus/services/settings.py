"""KVManager's options. Each comes from an argument, else a KVBUS_* variable, else its default."""

from __future__ import annotations

import difflib
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from kvbus import limits
from kvbus.errors import UsageError
from kvbus.messages.access import Access
from kvbus.transport.contract import EngineSettings

Parser = Callable[[str, Any], Any]

_ENGINE = EngineSettings()


def _text(what: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not value:
        raise UsageError(f"{what} must be a non-empty string")  # the value may be a secret
    return str(os.fspath(value))


def _urls(what: str, value: Any) -> str:
    many = isinstance(value, list | tuple) and value
    return ",".join(_text(what, url) for url in value) if many else _text(what, value)


def _names(what: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",")]
    if not isinstance(value, Iterable):
        raise UsageError(f"{what} must be a list of names, not {value!r}")
    return tuple(dict.fromkeys(limits.name(f"a name in {what}", name) for name in value))


def _number(value: Any, kind: Callable[[str], Any]) -> Any:
    """Text as a number. What isn't one is left for the caller's check to name."""
    try:
        return kind(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _seconds(what: str, value: Any) -> float:
    return limits.seconds(what, _number(value, float))


def _peer_seconds(what: str, value: Any) -> float:
    if not 0.1 <= (seconds := _seconds(what, value)) <= 86400:
        raise UsageError(f"{what} must be from 0.1 to 86400 seconds, not {seconds:g}")
    return seconds


def _seconds_or_zero(what: str, value: Any) -> float:
    return 0.0 if _number(value, float) == 0 else _seconds(what, value)


def _seconds_or_never(what: str, value: Any) -> float | None:
    never = value is None or (isinstance(value, str) and value.lower() == "none")
    return None if never else _seconds(what, value)


def _probability(what: str, value: Any) -> float:
    chance = _number(value, float)
    if not isinstance(chance, numbers.Real) or not 0 <= float(chance) <= 1:
        raise UsageError(f"{what} must be a number from 0 to 1, not {value!r}")
    return float(chance)


def _switch(what: str, value: Any) -> bool:
    word = str(value).lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise UsageError(f"{what} must be true or false, not {value!r}")
    return word in ("1", "true", "yes", "on")


def _count(low: int, high: int | None = None) -> Parser:
    return lambda what, value: limits.integer(what, _number(value, int), low, high)


def _one_of(*choices: str) -> Parser:
    def parse(what: str, value: Any) -> str:
        if (word := str(value).lower()) not in choices:
            raise UsageError(f"{what} must be one of {', '.join(choices)}, not {value!r}")
        return word

    return parse


def _nics(what: str, value: Any) -> dict[int | None, tuple[str, ...]]:
    """Names for every rank, or for each GPU: a mapping, or text like `0=a,b;1=c`."""
    if isinstance(value, str) and "=" in value:
        value = dict(part.partition("=")[::2] for part in value.split(";") if part.strip())
    if not isinstance(value, Mapping):
        return {None: _names(what, value)}
    return {_count(0)(f"a GPU in {what}", gpu): _names(what, nics) for gpu, nics in value.items()}


def _option(default: Any, parse: Parser, meaning: str, *, secret: bool = False) -> Any:
    metadata = {"parse": parse, "meaning": meaning, "secret": secret}
    return field(default=default, repr=parse is not _urls and not secret, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    nats: str = _option("nats://127.0.0.1:4222", _urls, "NATS URLs, joined by commas.")
    cluster: str = _option("default", limits.name, "Ranks see only their own cluster.")
    aliases: tuple[str, ...] = _option((), _names, "More names to answer to.")
    transports: tuple[str, ...] = _option(
        (), _names, "Transports in order of preference. Default: the best that both ends can use."
    )
    host: str = _option(
        "127.0.0.1", _text, "The address to listen on; `auto` takes the one that reaches NATS."
    )
    advertise_host: str | None = _option(None, _text, "The address that peers connect to.")
    port: int = _option(
        0, _count(0, 65535), "The port that a prefill rank listens on; 0 picks one."
    )
    bootstrap_timeout: float = _option(300.0, _seconds, "Seconds that a room may be Bootstrapping.")
    waiting_timeout: float = _option(300.0, _seconds, "Seconds without progress after that.")
    peer_timeout: float = _option(
        5.0, _peer_seconds, "Seconds of silence that mean a peer is lost."
    )
    fence_timeout: float | None = _option(
        20.0, _seconds_or_never, "Seconds to hold pages for a lost one-sided writer, or `none`."
    )
    drain_timeout: float = _option(5.0, _seconds_or_zero, "Seconds that closing waits for rooms.")
    drain_on_sigterm: bool = _option(
        True, _switch, "Close on SIGTERM, unless the program has a handler of its own."
    )
    weights_version: str | None = _option(None, limits.label, "Must match, room by room.")
    dp_follows_room: bool = _option(
        True, _switch, "On prefill: a room's DP rank is `room % dp_size`. If false, decode asks."
    )
    aux_over_shm: bool = _option(True, _switch, "Use shared memory for aux on one host.")
    failure_probability: float = _option(0.0, _probability, "Fail this share of rooms, for tests.")
    staging_bytes: int = _option(
        _ENGINE.staging_bytes, _count(1 << 20, 1 << 36), "Host memory that an engine packs into."
    )
    rdma_devices: Mapping[int | None, tuple[str, ...]] | None = _option(
        None, _nics, "NICs, as `a,b`, or for each GPU as `0=a,b;1=c`. Default: the engine's choice."
    )
    mori_qp_per_transfer: int = _option(
        _ENGINE.mori_qp_per_transfer, _count(1, 64), "MoRI's queue pairs for each transfer."
    )
    mori_post_batch_size: int = _option(
        _ENGINE.mori_post_batch_size,
        _count(-1, 1 << 16),
        "Writes posted at once; -1 is MoRI's own.",
    )
    mori_workers: int = _option(_ENGINE.mori_workers, _count(1, 64), "MoRI's worker threads.")
    mori_poll_mode: str = _option(
        _ENGINE.mori_poll_mode, _one_of("polling", "event"), "`polling` or `event`."
    )
    mooncake_protocol: str = _option(
        _ENGINE.mooncake_protocol, _one_of("rdma", "tcp"), "`rdma` or `tcp`."
    )
    ascend_op_type: str = _option(_ENGINE.ascend_op_type, _text, "Such as `sdma` or `host_rdma`.")
    ascend_store_url: str | None = _option(None, _text, "Passed to MemFabric as its store URL.")
    ascend_parallel_layers: bool = _option(
        False, _switch, "Write layers in parallel, and not in one batch."
    )
    nats_user: str | None = _option(None, _text, "The NATS user.")
    nats_password: str | None = _option(None, _text, "That user's password.", secret=True)
    nats_token: str | None = _option(None, _text, "A NATS token.", secret=True)
    nats_nkey: str | None = _option(None, _text, "A file with a NATS nkey seed.")
    nats_creds: str | None = _option(None, _text, "A NATS credentials file.")
    nats_tls_ca: str | None = _option(None, _text, "A CA file to check NATS by. Implies TLS.")
    nats_tls_cert: str | None = _option(None, _text, "A client certificate file. Implies TLS.")
    nats_tls_key: str | None = _option(None, _text, "That certificate's key file.")

    @classmethod
    def resolve(cls, options: Mapping[str, Any]) -> Settings:
        known = {option.name: option for option in fields(cls)}
        for name in sorted(options.keys() - known.keys()):
            close = difflib.get_close_matches(name, known, 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise UsageError(f"unknown option {name!r}{hint}")
        values = {}
        for name, option in known.items():
            parse = option.metadata["parse"]
            if options.get(name) is not None or (name in options and parse is _seconds_or_never):
                values[name] = parse(name, options[name])
            elif text := os.environ.get(variable(name), "").strip():
                values[name] = parse(variable(name), text)
        return cls(**values)

    def engines(self, gpu: int) -> EngineSettings:
        """For a pool on this GPU, or in host memory if it is -1."""
        nics = self.rdma_devices or {None: ()}
        if gpu < 0 and None not in nics:
            nics = {gpu: tuple(dict.fromkeys(nic for names in nics.values() for nic in names))}
        if (own := nics.get(None, nics.get(gpu))) is None:
            raise UsageError(f"rdma_devices names no NIC for GPU {gpu}, which holds the pool")
        values = {option.name: getattr(self, option.name) for option in fields(EngineSettings)}
        return EngineSettings(**{**values, "rdma_devices": own})

    def access(self) -> Access:
        return Access.parse(
            self.nats,
            token=self.nats_token,
            user=self.nats_user,
            password=self.nats_password,
            nkey_file=self.nats_nkey,
            creds_file=self.nats_creds,
            ca_file=self.nats_tls_ca,
            cert_file=self.nats_tls_cert,
            key_file=self.nats_tls_key,
        )


def variable(option: str) -> str:
    return f"KVBUS_{option.upper()}"
