"""The threads that move a rank's bytes, and how they report to the actor."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, ParamSpec, cast

from kvbus.errors import KVBusError, describe, printable
from kvbus.layout.pool import KVPool
from kvbus.manager.mailbox import Mailbox
from kvbus.manager.transports import Transports
from kvbus.manager.troubles import Troubles
from kvbus.protocol.ports import LinkEvents

log = logging.getLogger("kvbus")

P = ParamSpec("P")


class LinkThreads:
    """Starts the threads of a rank's links, and knows which still run."""

    def __init__(self, name: str, mailbox: Mailbox, troubles: Troubles) -> None:
        self._name = name
        self._mailbox = mailbox
        self._troubles = troubles
        self._running: set[threading.Thread] = set()

    def start(self, name: str, run: Callable[[], None], events: LinkEvents) -> None:
        """Whatever `run` raises breaks the link that `events` belongs to, and no other."""

        def guarded() -> None:
            try:
                run()
            except BaseException as error:
                self.report_break(events, error)
            finally:
                self._running.discard(thread)

        thread = threading.Thread(target=guarded, name=f"kvbus-{name}", daemon=True)
        self._running.add(thread)
        try:
            thread.start()
        except BaseException:
            self._running.discard(thread)
            raise

    def report_break(self, events: LinkEvents, error: BaseException) -> None:
        """Tell the pairing that its link has broken. An unexpected error is also logged."""
        if not isinstance(error, OSError | KVBusError):
            log.error("a link thread of %s died", self._name, exc_info=error)
            reason = f"a link thread died: {printable(describe(error))}"
            self._mailbox.post(self._troubles.complain, reason)
        # Its traceback would keep the link's mappings for as long as the error lives.
        self._mailbox.post(events.link_broken, error.with_traceback(None))

    def join(self, timeout_s: float) -> bool:
        """True if all have ended in that time."""
        deadline = time.monotonic() + timeout_s
        while self._running and time.monotonic() < deadline:
            time.sleep(0.002)
        return not self._running


class LinkContext(NamedTuple):
    """What all the links of a rank share."""

    pool: KVPool
    transports: Transports
    mailbox: Mailbox
    threads: LinkThreads

    def posted(self, event: Callable[P, None]) -> Callable[P, None]:
        """A function that any thread may call, to have the actor call `event`."""
        return cast("Callable[P, None]", partial(self.mailbox.post, event))
