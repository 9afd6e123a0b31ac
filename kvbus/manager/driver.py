"""The protocol's Driver port, on NATS, transports and threads."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Mapping
from functools import partial

from kvbus.errors import ErrorCode, TransferError, describe, printable
from kvbus.layout.pool import KVPool
from kvbus.manager.inbound import Inbound
from kvbus.manager.link_threads import LinkContext, LinkThreads
from kvbus.manager.mailbox import Mailbox
from kvbus.manager.outbound import BrokenOutbound, Outbound
from kvbus.manager.subscriptions import Subscriptions
from kvbus.manager.transports import Transports
from kvbus.manager.troubles import Troubles
from kvbus.messages import codec
from kvbus.messages.wire import Body, Plan
from kvbus.protocol.ports import Handshake, InstanceInfo, ReceiveEvents, SendEvents, SendLink

log = logging.getLogger("kvbus")


class LiveDriver:
    """What one node acts through. It lives on the actor's thread.

    Attributes:
        instances: What is known of each name. A change makes a new mapping, for the snapshots.
    """

    def __init__(
        self,
        name: str,
        incarnation: int,
        pool: KVPool,
        subscriptions: Subscriptions,
        transports: Transports,
        mailbox: Mailbox,
        troubles: Troubles,
        show_state: Callable[[], None],
    ) -> None:
        self.instances: Mapping[str, InstanceInfo] = {}
        self.subscribe = partial(subscriptions.add, incarnation)
        self.unsubscribe = partial(subscriptions.remove, incarnation)
        self.show_state = show_state
        self.offers = transports.offers
        self.name = name
        self._incarnation = incarnation
        self._bus = subscriptions.bus
        self._troubles = troubles
        self._threads = LinkThreads(name, mailbox, troubles)
        self._shared = LinkContext(pool, transports, mailbox, self._threads)
        self._links: weakref.WeakSet[Inbound | Outbound] = weakref.WeakSet()

    def publish(self, subject: str, body: Body) -> None:
        self._bus.publish(subject, codec.encode_packet(self._incarnation, body))

    def connect(self, handshake: Handshake, events: ReceiveEvents) -> Inbound:
        try:
            self._links.add(link := Inbound(self._shared, handshake, events))
        except TransferError:
            raise
        except Exception as error:
            raise self._shortage(error) from None
        return link

    def accept(self, handshake: Handshake, plan: Plan, events: SendEvents) -> SendLink:
        try:
            self._links.add(link := Outbound(self._shared, handshake, plan, events))
        except TransferError:
            raise
        except Exception as error:
            return BrokenOutbound(self._shared, events, self._shortage(error))
        return link

    def listed(self, name: str, info: InstanceInfo | None) -> None:
        others = {other: known for other, known in self.instances.items() if other != name}
        self.instances = {**others, name: info} if info else others

    def paired(self, peer: str, plan: Plan) -> None:
        if plan.degraded:
            self._troubles.count("transport_fallbacks")
        log.log(
            logging.WARNING if plan.degraded else logging.INFO,
            "%s paired with %s over %s%s",
            self.name,
            peer,
            printable(plan.transport or "the bus alone"),
            printable(plan.passed_over and f", passing over {plan.passed_over}"),
        )

    def unpaired(self, peer: str, error: TransferError) -> None:
        level = logging.INFO if error.code == ErrorCode.CLOSED else logging.WARNING
        log.log(level, "%s is no longer paired with %s: %s", self.name, peer, error)

    def stop_links(self, timeout_s: float) -> bool:
        """Close every link. True if all their threads have ended."""
        for link in list(self._links):
            link.close()
        return self._threads.join(timeout_s)

    def _shortage(self, error: Exception) -> TransferError:
        """A shortage, such as of threads or memory, costs only the pairing that met it."""
        reason = f"{self.name} could not set up a link: {describe(error)}"
        return TransferError(ErrorCode.TRANSPORT, reason)
