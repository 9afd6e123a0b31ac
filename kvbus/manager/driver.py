"""The protocol's Driver port, on NATS, transports and threads."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from kvbus.errors import ErrorCode, KVBusError, TransferError, describe, printable
from kvbus.layout.pool import KVPool
from kvbus.manager.links import Inbound, Outbound
from kvbus.manager.transports import Transports
from kvbus.messages import codec
from kvbus.messages.bus import Bus
from kvbus.messages.wire import Body, Plan
from kvbus.protocol.ports import Handshake, InstanceInfo, ReceiveEvents, SendEvents

log = logging.getLogger("kvbus")


class LiveDriver:
    def __init__(
        self,
        name: str,
        incarnation: int,
        pool: KVPool,
        bus: Bus,
        transports: Transports,
        post: Callable[..., None],
        complain: Callable[[str], None],
        die: Callable[[BaseException], None],
    ) -> None:
        self.pool = pool
        self.transports = transports
        self.instances: dict[str, InstanceInfo] = {}
        self.fallbacks = 0
        self.subscribe = bus.subscribe
        self.unsubscribe = bus.unsubscribe
        self.offers = transports.offers
        self._name = name
        self._incarnation = incarnation
        self._bus = bus
        self._post = post
        self._complain = complain
        self._die = die
        self._threads: set[threading.Thread] = set()
        self._links: weakref.WeakSet[Inbound | Outbound] = weakref.WeakSet()

    def publish(self, subject: str, body: Body) -> None:
        self._bus.publish(subject, codec.encode_packet(self._incarnation, body))

    def connect(self, handshake: Handshake, events: ReceiveEvents) -> Inbound:
        self._links.add(link := Inbound(self, handshake, events))
        return link

    def accept(self, handshake: Handshake, plan: Plan, events: SendEvents) -> Outbound:
        self._links.add(link := Outbound(self, handshake, plan, events))
        return link

    def listed(self, name: str, info: InstanceInfo | None) -> None:
        if info is None:
            self.instances.pop(name, None)
        else:
            self.instances[name] = info

    def paired(self, peer: str, plan: Plan) -> None:
        self.fallbacks += plan.degraded
        log.log(
            logging.WARNING if plan.degraded else logging.INFO,
            "%s paired with %s over %s%s",
            self._name,
            peer,
            printable(plan.transport or "the bus alone"),
            printable(plan.passed_over and f", passing over {plan.passed_over}"),
        )

    def unpaired(self, peer: str, error: TransferError) -> None:
        level = logging.INFO if error.code == ErrorCode.CLOSED else logging.WARNING
        log.log(level, "%s is no longer paired with %s: %s", self._name, peer, error)

    # ---- For links ----

    def post(self, call: Callable[..., object], *args: Any) -> None:
        self._post(call, *args)

    def spawn(self, name: str, run: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                run()
            except BaseException as error:
                self._die(error)
            finally:
                self._threads.discard(thread)

        thread = threading.Thread(target=guarded, name=f"kvbus-{name}", daemon=True)
        self._threads.add(thread)
        try:
            thread.start()
        except RuntimeError:
            self._threads.discard(thread)
            raise

    def link_failed(self, error: BaseException) -> None:
        if not isinstance(error, OSError | KVBusError):
            log.error("a link thread of %s died", self._name, exc_info=error)
            self._complain(f"a link thread died: {printable(describe(error))}")

    def stop_links(self, timeout_s: float) -> bool:
        """Close every link. True if all their threads have ended."""
        for link in list(self._links):
            link.close()
        deadline = time.monotonic() + timeout_s
        while self._threads and time.monotonic() < deadline:
            time.sleep(0.002)
        return not self._threads
