"""A rank's transports, and the choice among them for each pairing."""

from __future__ import annotations

import logging

from kvbus.errors import KVBusError, describe
from kvbus.messages.wire import Offer, Registration
from kvbus.protocol.ports import Handshake
from kvbus.services.settings import Settings
from kvbus.transport import Inlet, Link, Outlet, Transport, TransportContext, registry
from kvbus.transport.shm import ShmTransport

log = logging.getLogger("kvbus")


class Transports:
    def __init__(self, settings: Settings, context: TransportContext) -> None:
        self._named = bool(settings.transports)
        self._open: dict[str, Transport] = {}
        self._aux: Transport | None = None
        kinds = {name: registry.find(name) for name in settings.transports or registry.BUILT_IN}
        try:
            for name, kind in kinds.items():
                self._open[name] = _start(name, kind, context)
            if settings.aux_over_shm and context.pool.aux_slots:
                self._aux = self._open.get("shm") or _start("shm", ShmTransport, context)
        except BaseException:
            self.close()
            raise

    def offers(self) -> tuple[tuple[Offer, ...], Offer | None]:
        offers = tuple(Offer(name, transport.describe()) for name, transport in self._open.items())
        return offers, Offer("shm", self._aux.describe()) if self._aux else None

    def one_sided(self, name: str) -> bool:
        return self._open[name].one_sided

    def connect(self, handshake: Handshake) -> tuple[str, Inlet]:
        """The first transport that both ends have and that passes its probe."""
        ours, theirs = _descriptors(handshake.own), _descriptors(handshake.peer)
        shared = [
            name for name in (ours if self._named else theirs) if name in ours.keys() & theirs
        ]
        if not shared:
            raise KVBusError(f"prefill has {list(theirs)}, decode has {list(ours)}")
        reasons = []
        for name in shared:
            try:
                link = Link(ours[name], theirs[name], handshake.sections)
                return name, self._open[name].connect(link)
            except Exception as error:
                reasons.append(f"{name}: {describe(error)}")
                log.info("passed over for %r: %r", handshake.peer.instance, reasons[-1])
        raise KVBusError("; ".join(reasons))

    def accept(self, name: str, handshake: Handshake) -> Outlet:
        ours, theirs = _descriptors(handshake.own), _descriptors(handshake.peer)
        return self._open[name].accept(Link(ours[name], theirs[name], handshake.sections))

    def may_share_aux(self, handshake: Handshake) -> bool:
        offered = handshake.own.aux_offer and handshake.peer.aux_offer
        return bool(offered) and handshake.sections.has_aux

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
