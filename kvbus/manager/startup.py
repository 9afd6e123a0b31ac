"""What a rank works out, and checks, before it serves."""

from __future__ import annotations

import asyncio
import time

from kvbus.config.settings import BusSettings, Settings
from kvbus.errors import BusError, UsageError
from kvbus.layout.pool import KVPool
from kvbus.layout.regions import Region
from kvbus.messages import codec, wire
from kvbus.messages.bus import Bus
from kvbus.messages.bus_client import BusClient
from kvbus.messages.fleet import RankId
from kvbus.messages.subjects import Subjects
from kvbus.protocol.pairing import rank_name
from kvbus.protocol.ports import Config
from kvbus.transport import TransportContext
from kvbus.transport.device.pool_devices import DeviceSettings, PoolDevices

# A holder that stays silent this long is frozen, or its host is gone, and loses its seat.
CLAIM_S = 2.0
_MIN_PAYLOAD_BYTES = 16 << 10
# A datagram may have to be repeated to another server, or after a restart, so each fits in the
# least that any server may allow, with room for its frame.
_DATAGRAM_BYTES = _MIN_PAYLOAD_BYTES - (1 << 10)


def transport_context(pool: KVPool, settings: Settings, *, sends: bool) -> TransportContext:
    access = settings.access()
    host = access.local_address() if settings.host == "auto" else settings.host.strip("[]")
    advertised = settings.advertise_host or host
    if advertised in ("0.0.0.0", "::"):
        advertised = access.local_address()
    return TransportContext(
        pool,
        sends=sends,
        host=host,
        advertise_host=advertised.strip("[]"),
        port=settings.port,
        peer_timeout_s=settings.peer_timeout,
        fence_timeout_s=settings.fence_timeout,
        engines=settings.engines(Region(0, 0, pool.placed[0].memory.device).device_id),
        devices=PoolDevices(
            pool,
            DeviceSettings(device_bytes=settings.device_bytes, device_share=settings.device_share),
        ),
    )


def config(instance: str, pool: KVPool, settings: Settings) -> Config:
    return Config(
        cluster=settings.cluster,
        instance=instance,
        pool=pool.spec,
        bootstrap_timeout_s=settings.bootstrap_timeout,
        waiting_timeout_s=settings.waiting_timeout,
        peer_timeout_s=settings.peer_timeout,
        fence_timeout_s=settings.fence_timeout,
        datagram_bytes=_DATAGRAM_BYTES,
        dp_follows_room=settings.dp_follows_room,
        failure_probability=settings.failure_probability,
        checksum=settings.checksum,
        idle_timeout_s=settings.idle_timeout,
    )


def check_bus(settings: BusSettings) -> None:
    """Raise BusError now if programs with these settings could not connect later."""

    async def probe() -> None:
        async with BusClient(settings.access(), settings.cluster, "probe"):
            pass

    asyncio.run(probe())


async def claim(bus: Bus, subjects: Subjects, rank: RankId, role: wire.Role) -> None:
    """Raise if the bus is unfit, or if a live rank that is not draining holds this role's seat."""
    if (limit := bus.max_payload) < _MIN_PAYLOAD_BYTES:
        raise BusError(f"NATS's max_payload is {limit}, and kvbus needs {_MIN_PAYLOAD_BYTES}")
    seat = subjects.seat(role, rank.instance, rank.position)
    question = codec.encode_packet(rank.incarnation, wire.Claim())
    deadline = time.monotonic() + CLAIM_S
    while time.monotonic() < deadline:
        try:
            answer = await bus.request(seat, question, CLAIM_S / 8)
            if answer is None:
                return
            pulse = codec.decode_packet(answer).body
        except (TimeoutError, codec.Malformed):
            continue
        if pulse == wire.Pulse(draining=False):
            name = rank_name(role, rank.instance, rank.position)
            raise UsageError(f"{name} is already running: two live ranks can't share a name")
        # A draining holder may have a successor already, whose answer this one beat.
        deadline = min(deadline, time.monotonic() + CLAIM_S / 40)
