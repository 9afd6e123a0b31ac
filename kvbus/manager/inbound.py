"""Decode's end of a link: the protocol's ReceiveLink, on a real transport and threads."""

from __future__ import annotations

import contextlib
import queue
import threading
from functools import partial

import numpy as np

from kvbus import limits
from kvbus.errors import ErrorCode, TransferError, describe
from kvbus.layout.spec import AUX
from kvbus.manager.link_threads import LinkContext
from kvbus.manager.transports import Choice, clipped, in_words
from kvbus.messages.wire import Plan
from kvbus.protocol.ports import Handshake, ReceiveEvents
from kvbus.transport import Inlet, Landings, OutOfReach, Span, copy
from kvbus.transport.checksums import Checksums
from kvbus.transport.contract import interrupt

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
        self._suspect: str | None = None  # the transport to rest if the link breaks
        self._aux_jobs: queue.SimpleQueue[tuple[int, bytes] | None] | None = None
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._start = partial(shared.threads.start, events=events)
        self._start("in", self._run)

    def put_aux(self, ticket: int, data: bytes) -> None:
        if self._aux_jobs is None:
            self._land_aux(ticket, data)
        else:
            self._aux_jobs.put((ticket, data))

    def close(self, error: TransferError | None = None) -> None:
        if error and error.code == ErrorCode.TRANSPORT and self._suspect:
            self._shared.transports.rest(self._suspect, self._handshake)
        with self._lock:
            self._closed.set()
            if self._aux_jobs is not None:
                self._aux_jobs.put(None)
            for inlet in self._inlets:
                interrupt(inlet)

    def fenced(self) -> None:
        with self._lock:
            self._fenced = True
            while self._spent:
                self._spent.pop().fenced()

    def _land_aux_on_device(self, jobs: queue.SimpleQueue[tuple[int, bytes] | None]) -> None:
        """On a thread of its own, because a device can stall or fail."""
        while not self._closed.is_set() and (job := jobs.get()):
            self._land_aux(*job)

    def _land_aux(self, ticket: int, data: bytes) -> None:
        def fill(target: Span | None, start: int, stop: int) -> int:
            if target is not None:
                copy.copy(target, Span.flat(np.frombuffer(data, np.uint8)), start, stop)
            return stop

        self._landings.land(ticket, self._handshake.sections.aux[0], fill)

    def _run(self) -> None:
        try:
            with contextlib.ExitStack() as undo:
                choice = self._shared.transports.connect(self._handshake)
                undo.callback(choice.inlet.close)
                plan = self._open_the_rest(choice)
                undo.pop_all()
        except Exception as error:
            self._events.link_refused(describe(error))
            return
        self._suspect = self._suspect or choice.name
        self._events.link_opened(plan)
        self._serve(choice.name, choice.inlet)

    def _open_the_rest(self, choice: Choice) -> Plan:
        """Start the threads that go with the chosen transport, and say what was chosen."""
        transports, (name, _, passed_over, failed) = self._shared.transports, choice
        aux_over_shm = transports.may_share_aux(self._handshake)
        if aux_over_shm and name != "shm":
            try:
                self._start_aux_inlet()
            except Exception as error:  # aux then goes in the Status
                aux_over_shm = False
                if not isinstance(error, OutOfReach) and "shm" not in passed_over:
                    passed_over["shm for aux"] = describe(error)
        if not aux_over_shm and AUX in transports.devices.lanes():
            with self._lock:
                self._aux_jobs = queue.SimpleQueue()
            self._start("aux-in", partial(self._land_aux_on_device, self._aux_jobs))
        if failed:
            self._start("reprobe", partial(self._reprobe, failed))
        return Plan(
            transport=name,
            one_sided=transports.one_sided(name),
            aux_over_shm=aux_over_shm,
            passed_over=in_words(passed_over)[: limits.REASON_CHARS],
            degraded=bool(failed),
            reasons=clipped(passed_over),
        )

    def _start_aux_inlet(self) -> None:
        inlet = self._shared.transports.connect_aux(self._handshake)
        try:
            self._start("aux-in", partial(self._serve, "shm", inlet))
        except BaseException:
            inlet.close()
            raise

    def _reprobe(self, names: list[str]) -> None:
        pause_s = FIRST_REPROBE_S
        while not self._closed.wait(pause_s):
            if any(self._shared.transports.reaches(name, self._handshake) for name in names):
                self._events.better_link()
                return
            pause_s = min(1.5 * pause_s, LAST_REPROBE_S)

    def _serve(self, transport: str, inlet: Inlet) -> None:
        with self._lock:
            self._inlets.append(inlet)
            if self._closed.is_set():
                interrupt(inlet)
        try:
            inlet.serve(self._landings)
            raise ConnectionAbortedError("the transport stopped serving")
        except BaseException as error:
            if not self._closed.is_set():
                if not isinstance(error, ConnectionError):
                    self._suspect = transport
                self._events.link_broken(error)
        finally:
            with self._lock:
                self._inlets.remove(inlet)
            try:
                inlet.close()
            finally:
                self._spent.append(inlet)
                if self._fenced:
                    self.fenced()
