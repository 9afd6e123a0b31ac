"""A rank's transports, and the choice among them for each pairing."""

from __future__ import annotations

import logging
import time
from typing import NamedTuple

from kvbus.errors import KVBusError, describe, printable
from kvbus.messages.wire import Offer, Registration
from kvbus.protocol.ports import Handshake
from kvbus.services.settings import Settings
from kvbus.transport import Inlet, Link, Outlet, Transport, TransportContext, registry
from kvbus.transport.copy import device
from kvbus.transport.engines import devices
from kvbus.transport.shm import ShmTransport

log = logging.getLogger("kvbus")

_FIRST_REST_S = 10.0
_LONGEST_REST_S = 600.0


class _Rest(NamedTuple):
    until: float
    length_s: float


class Transports:
    def __init__(self, settings: Settings, context: TransportContext) -> None:
        self._named = bool(settings.transports)
        self._open: dict[str, Transport] = {}
        self._aux: Transport | None = None
        self._rests: dict[object, _Rest] = {}
        kinds = {name: registry.find(name) for name in settings.transports or registry.BUILT_IN}
        device.check_reachable(context.pool)
        try:
            for name, kind in kinds.items():
                self._open[name] = _start(name, kind, context)
            if not self._named:
                self._add_best_engine(context)
            if settings.aux_over_shm and context.pool.aux_slots:
                self._aux = self._open.get("shm") or _start("shm", ShmTransport, context)
        except BaseException:
            self.close()
            raise

    def offers(self) -> tuple[tuple[Offer, ...], Offer | None]:
        offers = tuple(Offer(name, transport.describe()) for name, transport in self._open.items())
        return offers, Offer("shm", self._aux.describe()) if self._aux else None

    @property
    def names(self) -> list[str]:
        return list(self._open)

    @property
    def any_one_sided(self) -> bool:
        return any(transport.one_sided for transport in self._open.values())

    def one_sided(self, name: str) -> bool:
        return self._open[name].one_sided

    def connect(self, handshake: Handshake) -> tuple[str, Inlet, dict[str, str]]:
        """The first transport of both ends that passes its probe, and why not each before it."""
        ours, theirs = _descriptors(handshake.own), _descriptors(handshake.peer)
        shared = [
            name for name in (ours if self._named else theirs) if name in ours.keys() & theirs
        ]
        if not shared:
            raise KVBusError(f"prefill has {list(theirs)}, decode has {list(ours)}")
        passed_over: dict[str, str] = {}
        for name in shared:
            try:
                inlet = self._open[name].connect(_link(name, handshake))
                if name == shared[-1] or not self._resting(name, handshake):
                    return name, inlet, passed_over
                inlet.close()
                passed_over[name] = "it passes its probe, but has just failed with real pages"
            except Exception as error:
                passed_over[name] = describe(error)
        raise KVBusError(in_words(passed_over))

    def blame(self, name: str, handshake: Handshake) -> None:
        """Prefer other transports to this peer for a while, and for longer each time.

        A probe writes host memory, so it can pass where an engine can't reach a GPU.
        """
        if self.one_sided(name):
            now, key = time.monotonic(), _path(name, handshake)
            self._rests = {k: r for k, r in self._rests.items() if now < r.until + _LONGEST_REST_S}
            length_s = 2 * self._rests[key].length_s if key in self._rests else _FIRST_REST_S
            length_s = min(length_s, _LONGEST_REST_S)
            self._rests[key] = _Rest(now + length_s, length_s)

    def reaches(self, name: str, handshake: Handshake) -> bool:
        if self._resting(name, handshake):
            return False
        try:
            self._open[name].connect(_link(name, handshake)).close()
        except Exception:
            return False
        return True

    def accept(self, name: str, handshake: Handshake) -> Outlet:
        return self._open[name].accept(_link(name, handshake))

    def may_share_aux(self, handshake: Handshake) -> bool:
        offered = handshake.own.aux_offer and handshake.peer.aux_offer
        return bool(offered and handshake.sections.aux)

    def connect_aux(self, handshake: Handshake) -> Inlet | None:
        """None if the peer turns out to be on another host."""
        assert self._aux is not None
        try:
            return self._aux.connect(_aux_link(handshake))
        except Exception:
            return None

    def accept_aux(self, handshake: Handshake) -> Outlet:
        assert self._aux is not None
        return self._aux.accept(_aux_link(handshake))

    def close(self) -> None:
        for transport in {*self._open.values(), self._aux}:
            if transport is not None:
                transport.close()

    def _resting(self, name: str, handshake: Handshake) -> bool:
        rest = self._rests.get(_path(name, handshake))
        return rest is not None and time.monotonic() < rest.until

    def _add_best_engine(self, context: TransportContext) -> None:
        """Engines open ports of their own, so a rank that keeps to loopback starts none unasked."""
        if _is_loopback(context.host) or not any(devices.rdma_devices().values()):
            return
        reasons = {}
        for name in registry.ENGINES:
            try:
                engine = _start(name, registry.find(name), context)
            except KVBusError as error:
                reasons[name] = str(error.__cause__)
                continue
            on_host = all(part.memory.device == "cpu" for part in context.pool.placed)
            self._open = {
                **({"shm": self._open["shm"]} if on_host else {}),
                name: engine,
                **self._open,
            }
            return
        log.warning("this host has RDMA, but no engine starts: %s", printable(in_words(reasons)))


def in_words(reasons: dict[str, str]) -> str:
    return "; ".join(f"{name}: {reason}" for name, reason in reasons.items())


def _is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def _path(name: str, handshake: Handshake) -> object:
    return name, handshake.peer.instance, handshake.peer.pool.position


def _link(name: str, handshake: Handshake) -> Link:
    ours, theirs = _descriptors(handshake.own), _descriptors(handshake.peer)
    return Link(ours[name], theirs[name], handshake.sections)


def _start(name: str, kind: type[Transport], context: TransportContext) -> Transport:
    try:
        return kind(context)
    except (KVBusError, OSError) as error:
        raise KVBusError(f"transport {name!r} can't be used: {describe(error)}") from error


def _descriptors(registration: Registration) -> dict[str, bytes]:
    return {offer.transport: offer.descriptor for offer in registration.offers}


def _aux_link(handshake: Handshake) -> Link:
    own, peer = handshake.own.aux_offer, handshake.peer.aux_offer
    assert own is not None
    assert peer is not None
    return Link(own.descriptor, peer.descriptor, handshake.sections)
