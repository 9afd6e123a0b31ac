"""Decode's end of a link: the protocol's ReceiveLink, on a real transport and threads."""

from __future__ import annotations

import queue
import threading
from functools import partial

import numpy as np

from kvbus import limits
from kvbus.errors import ErrorCode, TransferError, describe
from kvbus.layout.spec import AUX
from kvbus.manager.link_threads import LinkContext
from kvbus.manager.transports import clipped, in_words
from kvbus.messages.wire import Plan
from kvbus.protocol.ports import Handshake, ReceiveEvents
from kvbus.transport import Inlet, Landings, Span, copy
from kvbus.transport.checksums import Checksums

FIRST_REPROBE_S = 2.0
LAST_REPROBE_S = 60.0


class _Events:
    """A pairing's events, for its link's threads to call. Each is posted to the actor."""

    def __init__(self, shared: LinkContext, events: ReceiveEvents) -> None:
        self.link_opened = shared.posted(events.link_opened)
        self.link_refused = shared.posted(events.link_refused)
        self.better_link = shared.posted(events.better_link)
        self.progressed = shared.posted(events.progressed)
        self.landed = shared.posted(events.landed)
        self.summed = shared.posted(events.summed)
        self.revoked = shared.posted(events.revoked)
        self.link_broken = partial(shared.threads.report_break, events)


class Inbound:
    """Its thread probes the transports, and then lands the pages. Aux may take a second one."""

    def __init__(self, shared: LinkContext, handshake: Handshake, events: ReceiveEvents) -> None:
        self._shared = shared
        self._handshake = handshake
        self._events = _Events(shared, events)
        checksums = Checksums(handshake.sections) if handshake.checksum else None
        devices = shared.transports.devices
        self._landings = Landings(shared.pool, handshake.sections, self._events, checksums, devices)
        self.expect = self._landings.expect
        self.revoke = self._landings.revoke
        self._inlets: list[Inlet] = []
        self._spent: list[Inlet] = []  # closed, and yet to hear that they are fenced
        self._fenced = False
        self._transport: str | None = None
        self._aux_jobs: queue.SimpleQueue[tuple[int, bytes] | None] | None = None
        self._closed = threading.Event()
        self._lock = threading.Lock()
        shared.threads.start("in", self._run)

    def put_aux(self, ticket: int, data: bytes) -> None:
        if self._aux_jobs is None:
            self._land_aux(ticket, data)
        else:
            self._aux_jobs.put((ticket, data))

    def close(self, error: TransferError | None = None) -> None:
        if error and error.code == ErrorCode.TRANSPORT and self._transport:
            self._shared.transports.rest(self._transport, self._handshake)
        with self._lock:
            self._closed.set()
            if self._aux_jobs is not None:
                self._aux_jobs.put(None)
            for inlet in self._inlets:
                inlet.interrupt()

    def fenced(self) -> None:
        with self._lock:
            self._fenced = True
            while self._spent:
                self._spent.pop().fenced()

    def _land_aux_on_device(self, jobs: queue.SimpleQueue[tuple[int, bytes] | None]) -> None:
        """On a thread of its own, because a device can stall or fail."""
        try:
            while not self._closed.is_set() and (job := jobs.get()):
                self._land_aux(*job)
        except Exception as error:
            self._events.link_broken(error)

    def _land_aux(self, ticket: int, data: bytes) -> None:
        def fill(target: Span | None, start: int, stop: int) -> int:
            if target is not None:
                copy.copy(target, Span.flat(np.frombuffer(data, np.uint8)), start, stop)
            return stop

        self._landings.land(ticket, self._handshake.sections.aux[0], fill)

    def _run(self) -> None:
        transports = self._shared.transports
        try:
            name, inlet, passed_over, failed = transports.connect(self._handshake)
        except Exception as error:
            self._events.link_refused(describe(error))
            return
        aux_over_shm = transports.may_share_aux(self._handshake)
        if aux_over_shm and name != "shm":
            aux_inlet = transports.connect_aux(self._handshake)
            aux_over_shm = aux_inlet is not None
            if aux_inlet is not None:
                self._shared.threads.start("aux-in", partial(self._serve, aux_inlet))
        self._transport = name
        on_device = any(
            p.spec.index == AUX and p.memory.device != "cpu" for p in self._shared.pool.placed
        )
        if on_device and not aux_over_shm:
            self._aux_jobs = queue.SimpleQueue()
            self._shared.threads.start("aux-in", partial(self._land_aux_on_device, self._aux_jobs))
        may_heal = [other for other in failed if transports.may_heal(other)]
        choice = Plan(
            transport=name,
            one_sided=transports.one_sided(name),
            aux_over_shm=aux_over_shm,
            passed_over=in_words(passed_over)[: limits.REASON_CHARS],
            degraded=bool(may_heal),
            reasons=clipped(passed_over),
        )
        self._events.link_opened(choice)
        if may_heal:
            self._shared.threads.start("reprobe", partial(self._reprobe, may_heal))
        self._serve(inlet)

    def _reprobe(self, names: list[str]) -> None:
        pause_s = FIRST_REPROBE_S
        while not self._closed.wait(pause_s):
            if any(self._shared.transports.reaches(name, self._handshake) for name in names):
                self._events.better_link()
                return
            pause_s = min(1.5 * pause_s, LAST_REPROBE_S)

    def _serve(self, inlet: Inlet) -> None:
        with self._lock:
            self._inlets.append(inlet)
            if self._closed.is_set():
                inlet.interrupt()
        try:
            inlet.serve(self._landings)
            raise ConnectionAbortedError("the transport stopped serving")
        except BaseException as error:
            if not self._closed.is_set():
                self._events.link_broken(error)
        finally:
            with self._lock:
                self._inlets.remove(inlet)
            inlet.close()
            self._spent.append(inlet)
            if self._fenced:
                self.fenced()
