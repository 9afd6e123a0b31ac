"""KVManager's options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields

from kvbus import limits
from kvbus.config import options as parse
from kvbus.config.options import Options, option
from kvbus.errors import UsageError
from kvbus.messages.access import Access
from kvbus.transport.contract import EngineSettings
from kvbus.transport.device.pool_devices import DeviceSettings

_ENGINE = EngineSettings()
_DEVICE = DeviceSettings()


@dataclass(frozen=True, kw_only=True)
class BusSettings(Options):
    """What any program needs to reach a cluster."""

    nats: str = option("nats://127.0.0.1:4222", parse.urls, "NATS URLs, joined by commas.")
    cluster: str = option("default", limits.name, "Ranks see only their own cluster.")
    nats_user: str | None = option(None, parse.text, "The NATS user.")
    nats_password: str | None = option(None, parse.text, "That user's password.", secret=True)
    nats_token: str | None = option(None, parse.text, "A NATS token.", secret=True)
    nats_nkey: str | None = option(None, parse.text, "A file with a NATS nkey seed.")
    nats_creds: str | None = option(None, parse.text, "A NATS credentials file.")
    nats_tls_ca: str | None = option(None, parse.text, "A CA file to check NATS by. Implies TLS.")
    nats_tls_cert: str | None = option(None, parse.text, "A client certificate file. Implies TLS.")
    nats_tls_key: str | None = option(None, parse.text, "That certificate's key file.")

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


@dataclass(frozen=True, kw_only=True)
class Settings(BusSettings):
    """Every option of a `KVManager`."""

    aliases: tuple[str, ...] = option((), parse.names, "More names to answer to.")
    transports: tuple[str, ...] = option(
        (),
        parse.words,
        "Transports in order of preference. Default: the best that both ends can use.",
    )
    host: str = option(
        "127.0.0.1", parse.word, "The address to listen on; `auto` takes the one that reaches NATS."
    )
    advertise_host: str | None = option(None, parse.word, "The address that peers connect to.")
    port: int = option(
        0, parse.count(0, 65535), "The port that a prefill rank listens on; 0 picks one."
    )
    decode_port: int = option(
        0, parse.count(0, 65535), "The same for a rank that starts as a decode, and also sends."
    )
    bootstrap_timeout: float = option(
        300.0, parse.seconds, "Seconds that a room may be Bootstrapping."
    )
    waiting_timeout: float = option(300.0, parse.seconds, "Seconds without progress after that.")
    peer_timeout: float = option(
        5.0, parse.peer_seconds, "Seconds of silence that mean a peer is lost."
    )
    idle_timeout: float = option(
        300.0, parse.seconds, "Seconds without a room after which decode ends its pairings."
    )
    fence_timeout: float | None = option(
        20.0,
        parse.seconds_or_never,
        "Seconds to hold pages for a lost one-sided writer, or `none`.",
    )
    drain_timeout: float = option(
        5.0, parse.seconds_or_zero, "Seconds that closing waits for rooms."
    )
    drain_on_sigterm: bool = option(
        True, parse.switch, "Close on SIGTERM, unless the program has a handler of its own."
    )
    lend_gil: bool = option(
        True, parse.switch, "Let a busy caller's `poll`, `init` and `send` nap for kvbus's threads."
    )
    weights_version: str | None = option(None, limits.label, "Must match, room by room.")
    dp_follows_room: bool = option(
        True,
        parse.switch,
        "On prefill: a room's DP rank is `room % dp_size`. If false, decode asks.",
    )
    aux_over_shm: bool = option(True, parse.switch, "Use shared memory for aux on one host.")
    checksum: bool = option(
        False, parse.switch, "Check each room's bytes in the receiver's pool. Either side may ask."
    )
    failure_probability: float = option(
        0.0, parse.probability, "Fail this share of rooms, for tests."
    )
    metrics_interval: float = option(
        2.0, parse.interval, "Seconds between a rank's metrics reports; 0 sends none."
    )
    rank_metrics_port: int | None = option(
        None,
        parse.count(1, 65535),
        "Serve this rank's own `/metrics` on `host`, at this port plus the rank's index.",
    )
    staging_bytes: int = option(
        _ENGINE.staging_bytes,
        parse.size(1 << 20, 1 << 36),
        "Host memory that an engine packs a host pool's pages into.",
    )
    device_bytes: int = option(
        _DEVICE.device_bytes,
        parse.size(16_000_000, 1 << 36),
        "All the device memory that a rank with a device pool takes, which it does at start.",
    )
    device_share: float = option(
        _DEVICE.device_share,
        parse.share,
        "The share of a GPU's multiprocessors that kvbus's kernels may occupy.",
    )
    rdma_devices: Mapping[int | None, tuple[str, ...]] | None = option(
        None,
        parse.nics,
        "NICs, as `a,b`, or for each GPU as `0=a,b;1=c`. Default: the engine's choice.",
    )
    mori_qp_per_transfer: int = option(
        _ENGINE.mori_qp_per_transfer, parse.count(1, 64), "MoRI's queue pairs for each transfer."
    )
    mori_post_batch_size: int = option(
        _ENGINE.mori_post_batch_size,
        parse.count(-1, 1 << 16),
        "Writes posted at once; -1 is MoRI's own.",
    )
    mori_workers: int = option(_ENGINE.mori_workers, parse.count(1, 64), "MoRI's worker threads.")
    mori_poll_mode: str = option(
        _ENGINE.mori_poll_mode, parse.one_of("polling", "event"), "`polling` or `event`."
    )
    nixl_backend: str = option(
        _ENGINE.nixl_backend, parse.word, "NIXL's backend, such as `LIBFABRIC` or `UCCL`."
    )
    mooncake_protocol: str = option(
        _ENGINE.mooncake_protocol, parse.one_of("rdma", "tcp"), "`rdma` or `tcp`."
    )
    ascend_op_type: str = option(
        _ENGINE.ascend_op_type, parse.word, "Such as `sdma` or `host_rdma`."
    )
    ascend_store_url: str | None = option(None, parse.word, "Passed to MemFabric as its store URL.")
    ascend_parallel_layers: bool = option(
        False, parse.switch, "Write layers in parallel, and not in one batch."
    )

    def engines(self, gpu: int) -> EngineSettings:
        """For a pool on this GPU, or in host memory if it is -1."""
        nics = self.rdma_devices or {None: ()}
        if gpu < 0 and None not in nics:
            nics = {gpu: tuple(dict.fromkeys(nic for names in nics.values() for nic in names))}
        if (own := nics.get(None, nics.get(gpu))) is None:
            raise UsageError(f"rdma_devices names no NIC for GPU {gpu}, which holds the pool")
        values = {field.name: getattr(self, field.name) for field in fields(EngineSettings)}
        return EngineSettings(**{**values, "rdma_devices": own})
