"""A rank's transports, and the choice among them for each pairing."""

from __future__ import annotations

import copy
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kvbus import limits
from kvbus.config.settings import Settings
from kvbus.errors import KVBusError, describe, printable
from kvbus.messages.wire import Offer, Registration
from kvbus.protocol.ports import Handshake, Offers
from kvbus.transport import Inlet, Link, Outlet, OutOfReach, Transport, TransportContext, registry
from kvbus.transport.engines import devices as rdma
from kvbus.transport.shm import ShmTransport

log = logging.getLogger("kvbus")

_FIRST_REST_S = 10.0
_LONGEST_REST_S = 600.0


class _Rest(NamedTuple):
    """A time for which a transport that failed with real pages is not chosen for that peer."""

    until: float
    length_s: float


class Choice(NamedTuple):
    """The transport that passed its probe."""

    name: str
    inlet: Inlet
    passed_over: dict[str, str]  # why not each better path
    failed: list[str]  # those of them that were probed, and should have reached the peer


class Transports:
    """Those that a rank has started, best first.

    Attributes:
        unusable: Why not, for each path that the rank would have taken unasked and can't start.
    """

    def __init__(self, settings: Settings, context: TransportContext) -> None:
        self.devices = context.devices
        self.unusable = dict(context.devices.passed_over)
        self._named = bool(settings.transports)
        self._open: dict[str, Transport] = {}
        self._aux: Transport | None = None
        self._rests: dict[object, _Rest] = {}
        wanted = [(name,) for name in settings.transports] or _unasked(context)
        shares = sum(_device_stagings(registry.find(names[0]), context) for names in wanted)
        context = replace(context, staging_shares=max(shares, 1))
        try:
            for names in wanted:
                self._start_first(names, context)
            if settings.aux_over_shm and context.pool.aux_slots:
                self._aux = self._open.get("shm") or _start("shm", partial(ShmTransport, context))
        except BaseException:
            self.close()
            raise
        if self.unusable:
            log.warning("this rank must do without %s", printable(in_words(self.unusable)))

    def reversed(self) -> Transports:
        """For a rank that also receives: the same transports in the other direction."""
        other = copy.copy(self)
        other._open, other._aux, other._rests = {}, None, {}
        try:
            for name, transport in self._open.items():
                other._open[name] = _start(name, transport.reversed)
            if self._aux:
                other._aux = other._open.get("shm") or _start("shm", self._aux.reversed)
        except BaseException:
            other.close()
            raise
        return other

    def offers(self) -> Offers:
        """For a new pairing."""
        unusable = dict(self.unusable)

        def offer(name: str, transport: Transport) -> Offer | None:
            try:
                return Offer(name, transport.describe())
            except Exception as error:
                unusable[name] = describe(error)
                return None

        pages = tuple(filter(None, (offer(*each) for each in self._open.items())))
        return Offers(pages, offer("shm", self._aux) if self._aux else None, clipped(unusable))

    @property
    def names(self) -> list[str]:
        return list(self._open)

    @property
    def any_one_sided(self) -> bool:
        return any(transport.one_sided for transport in self._open.values())

    def one_sided(self, name: str) -> bool:
        return self._open[name].one_sided

    def stays_on_device(self, name: str) -> bool:
        """Whether this transport moves the pool's pages from device to device."""
        return self.devices.pages is not None and self.devices.memory in self._open[name].memory

    def connect(self, handshake: Handshake) -> Choice:
        """The first transport of both ends that passes its probe."""
        self.devices.bind()
        ours, theirs = _descriptors(handshake.own), _descriptors(handshake.peer)
        shared = [
            name for name in (ours if self._named else theirs) if name in ours.keys() & theirs
        ]
        passed_over = {
            name: f"on {role}, {reason}"
            for role, side in (("prefill", handshake.peer), ("decode", handshake.own))
            for name, reason in side.unusable.items()
        }
        if not shared:
            why = f" ({in_words(passed_over)})" if passed_over else ""
            raise KVBusError(f"prefill has {list(theirs)}, decode has {list(ours)}{why}")
        failed: list[str] = []
        for name in shared:
            try:
                inlet = self._open[name].connect(_link(name, handshake))
                if name == shared[-1] or not self._resting(name, handshake):
                    return Choice(name, inlet, passed_over, failed)
                inlet.close()
                raise KVBusError("it passes its probe, but has just failed with real pages")
            except Exception as error:
                passed_over[name] = describe(error)
                if not isinstance(error, OutOfReach):
                    failed.append(name)
        raise KVBusError(in_words(passed_over))

    def rest(self, name: str, handshake: Handshake) -> None:
        """Prefer other transports to this peer for a while, and for longer each time.

        A probe is a few bytes, so it can pass where real pages don't.
        """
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
        self.devices.bind()
        return self._open[name].accept(_link(name, handshake))

    def may_share_aux(self, handshake: Handshake) -> bool:
        offered = handshake.own.aux_offer and handshake.peer.aux_offer
        return bool(offered and handshake.sections.aux)

    def connect_aux(self, handshake: Handshake) -> Inlet:
        assert self._aux is not None
        if self._resting("shm", handshake):
            raise KVBusError("it has just failed")
        return self._aux.connect(_aux_link(handshake))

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

    def _start_first(self, names: tuple[str, ...], context: TransportContext) -> None:
        """Start one of these. It is an error if one that was named, or shm or tcp, can't."""
        reasons = {}
        for name in names:
            try:
                self._open[name] = _start(name, partial(registry.find(name), context))
                return
            except KVBusError as error:
                if self._named or name in registry.BUILT_IN:
                    raise
                reasons[name] = describe(error.__cause__ or error)
        self.unusable |= reasons


def _unasked(context: TransportContext) -> list[tuple[str, ...]]:
    """The transports of a rank that names none, best first. Of each group it takes one.

    Those that move the pool's memory as it is go before those that copy it through the host.
    """
    memory = context.devices.memory

    def taking(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in names if memory in registry.find(name).memory)

    # Engines open ports of their own, so a rank that keeps to loopback starts none unasked.
    has_fabric = not _is_loopback(context.host) and any(rdma.rdma_devices().values())
    between_gpus = taking(registry.BETWEEN_GPUS) if context.devices.pages else ()
    groups = [between_gpus, ("shm",), taking(registry.ENGINES) if has_fabric else (), ("tcp",)]
    return sorted(filter(None, groups), key=lambda names: not taking(names))


def _device_stagings(kind: type[Transport], context: TransportContext) -> int:
    """A sender packs into staging. A receiver needs some only if the peer writes to it."""
    shared = context.both_ways and kind.reversed is not Transport.reversed
    count = context.sends + (context.receives and kind.one_sided and not shared)
    return count if context.devices.memory in kind.memory else 0


def clipped(reasons: dict[str, str]) -> dict[str, str]:
    """As they fit in a message, or in a metric's label."""
    return {name: reason[: 2 * limits.NAME_BYTES] for name, reason in reasons.items()}


def in_words(reasons: dict[str, str]) -> str:
    return "; ".join(f"{name}: {reason}" for name, reason in reasons.items())


def _is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def _path(name: str, handshake: Handshake) -> object:
    return name, handshake.peer.instance, handshake.peer.pool.position


def _link(name: str, handshake: Handshake) -> Link:
    ours, theirs = _descriptors(handshake.own), _descriptors(handshake.peer)
    return Link(ours[name], theirs[name], handshake.sections)


def _start(name: str, construct: Callable[[], Transport]) -> Transport:
    try:
        return construct()
    except Exception as error:  # such as torch's, when a GPU is full
        raise KVBusError(f"transport {name!r} can't be used: {describe(error)}") from error


def _descriptors(registration: Registration) -> dict[str, bytes]:
    return {offer.transport: offer.descriptor for offer in registration.offers}


def _aux_link(handshake: Handshake) -> Link:
    own, peer = handshake.own.aux_offer, handshake.peer.aux_offer
    assert own is not None
    assert peer is not None
    return Link(own.descriptor, peer.descriptor, handshake.sections)
