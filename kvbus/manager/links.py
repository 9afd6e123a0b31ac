"""The protocol's link ports, on real transports and threads."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from kvbus import limits
from kvbus.errors import ErrorCode, TransferError, describe
from kvbus.layout.moves import Move
from kvbus.layout.pool import KVPool
from kvbus.layout.spec import AUX, KV
from kvbus.manager.transports import Transports, clipped, in_words
from kvbus.messages.wire import Plan
from kvbus.protocol.ports import Handshake, Lists, ReceiveEvents, SendEvents
from kvbus.transport import Inlet, Landings, Outlet, Piece, Span, Spans, copy
from kvbus.transport.checksums import Checksums
from kvbus.transport.send_worker import BATCH_BYTES, SendWorker

# Large, because a link's thread needs the GIL between pieces, and a busy scheduler is slow to
# give it up. Bounded, because rooms take turns by the piece.
PIECE_BYTES = 64 << 20
ONE_SIDED_PIECE_BYTES = 32 << 20
DEVICE_PIECE_BYTES = 256 << 20  # a link between devices runs dry at each piece's end, and is faster

FIRST_REPROBE_S = 2.0
LAST_REPROBE_S = 60.0


class Host(Protocol):
    """The actor, as links see it."""

    pool: KVPool
    transports: Transports

    def post(self, call: Callable[..., object], *args: Any) -> None: ...
    def spawn(self, name: str, run: Callable[[], None]) -> None: ...
    def link_failed(self, error: BaseException) -> None: ...


class _Relay:
    """Carries a link thread's events into the actor's mailbox."""

    def __init__(self, host: Host, events: SendEvents | ReceiveEvents) -> None:
        self._host = host
        self._events = events

    def __getattr__(self, name: str) -> Any:
        relay = partial(self._host.post, getattr(self._events, name))
        setattr(self, name, relay)
        return relay

    def link_broken(self, error: BaseException) -> None:
        self._host.link_failed(error)
        # Its traceback would keep the link's mappings for as long as the error lives.
        self._host.post(self._events.link_broken, error.with_traceback(None))


class _AuxRelay(_Relay):
    """Aux has no one-sided writes, so its send worker has no say in when a room is cancelled."""

    def cancelled(self, ticket: int) -> None:
        pass

    def link_closed(self) -> None:
        pass


class _StatusOutlet(Outlet):
    """Reads aux for the final Status, where the ranks share no memory."""

    def __init__(self, relay: _Relay) -> None:
        self._relay = relay

    def write(self, piece: Piece, progress: Callable[[], None]) -> None:
        packed = np.empty(piece.nbytes, np.uint8)
        for block in piece.host_blocks():
            copy.copy(Span.flat(packed), *block)
        self._relay.aux_read(piece.ticket, packed.tobytes())

    def interrupt(self) -> None:
        pass

    def close(self) -> None:
        pass


class Outbound:
    """A prefill rank's end of one link: a send worker for pages, and one if aux goes apart."""

    def __init__(self, host: Host, handshake: Handshake, plan: Plan, events: SendEvents) -> None:
        assert plan.transport is not None
        if plan.one_sided != host.transports.one_sided(plan.transport):
            reason = f"the two ends disagree on whether {plan.transport!r} is one-sided"
            raise TransferError(ErrorCode.PROTOCOL, reason)
        self._sections = handshake.sections
        self._spans = Spans(self._sections, host.pool.addresses, source=True)
        self._lanes = host.transports.devices.lanes()
        accept = partial(host.transports.accept, plan.transport, handshake)
        checksums = Checksums(self._sections) if handshake.checksum else None
        self._piece_bytes = ONE_SIDED_PIECE_BYTES if plan.one_sided else PIECE_BYTES
        if host.transports.stays_on_device(plan.transport):
            self._piece_bytes = DEVICE_PIECE_BYTES
        elif checksums and KV not in self._lanes:
            # A piece that fits in the cache is summed and moved for one read of memory.
            self._piece_bytes = BATCH_BYTES
        # An engine may work on all of a piece's buffers at once.
        self._split = self._sections.split_rows if plan.one_sided else self._sections.split
        new_worker = partial(SendWorker, checksums=checksums)
        self._pages = self._aux = new_worker(accept, _Relay(host, events), leased=plan.one_sided)
        host.spawn(f"{plan.transport}-out", self._pages.run)
        if self._sections.aux and not (plan.transport == "shm" and plan.aux_over_shm):
            relay = _AuxRelay(host, events)
            over_shm = partial(host.transports.accept_aux, handshake)
            accept_aux = over_shm if plan.aux_over_shm else partial(_StatusOutlet, relay)
            self._aux = new_worker(accept_aux, relay, leased=False)
            host.spawn("aux-out", self._aux.run)

    def ship(
        self, ticket: int, moves: Sequence[Move], source: Lists, target: Lists, priority: int
    ) -> None:
        aux = self._sections.aux
        apart = self._aux is not self._pages and moves[-1] in aux
        pages = moves[: -len(aux)] if apart else moves
        if pages:
            self._pages.submit(ticket, self._pieces(ticket, pages, source, target), priority)
        if apart:
            self._aux.submit(ticket, self._pieces(ticket, aux, source, target), priority)

    def cancel(self, ticket: int) -> bool:
        if self._aux is not self._pages:
            self._aux.cancel(ticket)
        return self._pages.cancel(ticket)

    def extend_lease(self, until: float) -> None:
        self._pages.extend_lease(until)

    def close(self) -> None:
        self._pages.close()
        self._aux.close()

    def _pieces(
        self, ticket: int, moves: Sequence[Move], source: Lists, target: Lists
    ) -> Iterator[Piece]:
        sections, lease = self._sections, self._pages.await_lease
        for move in moves:
            index = sections.all[move.section].index
            lane = self._lanes.get(index)
            for part in self._split(move, self._piece_bytes):
                nbytes, span = sections.nbytes(part), self._spans.of(part, source[index])
                yield Piece(ticket, part, nbytes, span, target.get(index), lane, lease)


class Inbound:
    """A decode rank's inlets for one pairing. Its thread probes, and then serves the pages."""

    def __init__(self, host: Host, handshake: Handshake, events: ReceiveEvents) -> None:
        self._host = host
        self._handshake = handshake
        self._relay = _Relay(host, events)
        checksums = Checksums(handshake.sections) if handshake.checksum else None
        devices = host.transports.devices
        self._landings = Landings(host.pool, handshake.sections, self._relay, checksums, devices)
        self.expect = self._landings.expect
        self.revoke = self._landings.revoke
        self._inlets: list[Inlet] = []
        self._spent: list[Inlet] = []  # closed, and yet to hear that they are fenced
        self._fenced = False
        self._transport: str | None = None
        self._aux_jobs: queue.SimpleQueue[tuple[int, bytes] | None] | None = None
        self._closed = threading.Event()
        self._lock = threading.Lock()
        host.spawn("in", self._run)

    def put_aux(self, ticket: int, data: bytes) -> None:
        if self._aux_jobs is None:
            self._land_aux(ticket, data)
        else:
            self._aux_jobs.put((ticket, data))

    def close(self, error: TransferError | None = None) -> None:
        if error and error.code == ErrorCode.TRANSPORT and self._transport:
            self._host.transports.blame(self._transport, self._handshake)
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
            self._relay.link_broken(error)

    def _land_aux(self, ticket: int, data: bytes) -> None:
        def fill(target: Span | None, start: int, stop: int) -> int:
            if target is not None:
                copy.copy(target, Span.flat(np.frombuffer(data, np.uint8)), start, stop)
            return stop

        self._landings.land(ticket, self._handshake.sections.aux[0], fill)

    def _run(self) -> None:
        transports = self._host.transports
        try:
            name, inlet, passed_over, failed = transports.connect(self._handshake)
        except Exception as error:
            self._relay.link_refused(describe(error))
            return
        aux_over_shm = transports.may_share_aux(self._handshake)
        if aux_over_shm and name != "shm":
            aux_inlet = transports.connect_aux(self._handshake)
            aux_over_shm = aux_inlet is not None
            if aux_inlet is not None:
                self._host.spawn("aux-in", partial(self._serve, aux_inlet))
        self._transport = name
        on_device = any(
            p.spec.index == AUX and p.memory.device != "cpu" for p in self._host.pool.placed
        )
        if on_device and not aux_over_shm:
            self._aux_jobs = queue.SimpleQueue()
            self._host.spawn("aux-in", partial(self._land_aux_on_device, self._aux_jobs))
        may_heal = [other for other in failed if transports.may_heal(other)]
        choice = Plan(
            transport=name,
            one_sided=transports.one_sided(name),
            aux_over_shm=aux_over_shm,
            passed_over=in_words(passed_over)[: limits.REASON_CHARS],
            degraded=bool(may_heal),
            reasons=clipped(passed_over),
        )
        self._relay.link_opened(choice)
        if may_heal:
            self._host.spawn("reprobe", partial(self._reprobe, may_heal))
        self._serve(inlet)

    def _reprobe(self, names: list[str]) -> None:
        pause_s = FIRST_REPROBE_S
        while not self._closed.wait(pause_s):
            if any(self._host.transports.reaches(name, self._handshake) for name in names):
                self._relay.better_link()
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
                self._relay.link_broken(error)
        finally:
            with self._lock:
                self._inlets.remove(inlet)
            inlet.close()
            self._spent.append(inlet)
            if self._fenced:
                self.fenced()
