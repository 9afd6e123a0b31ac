"""The names of a cluster's servers, as each agent remembers them.

There is no registry, and a frozen server answers no survey. But the others remember its name, and
with that an operator can ask NATS whether it is still connected. If it is not, it is lost.
"""

from __future__ import annotations

import contextlib

from kvbus import limits
from kvbus.messages import fleet
from kvbus.messages.bus_client import BusClient
from kvbus.messages.codec import Malformed
from kvbus.messages.fleet import Introduction, ServerName

_REPEAT_S = 60.0
# Longer than NATS takes to hang up on a frozen client, which then looks like a dead one.
_REMEMBER_S = 600.0


class Roster:
    """Says its own server's name at start, when it hears a new one, once a minute, and at last."""

    def __init__(self, bus_client: BusClient, own: ServerName) -> None:
        self._bus_client = bus_client
        self._own = own
        self._heard_at: dict[ServerName, float] = {}
        self._now = 0.0
        self._due_at = 0.0

    def listen(self) -> None:
        self._bus_client.bus.subscribe(self._bus_client.subjects.introductions(), self._hear)

    def rename(self, own: ServerName) -> None:
        if own != self._own:
            self.tick(self._now, leaving=True)
            self._own, self._due_at = own, 0.0

    def others(self) -> tuple[ServerName, ...]:
        return tuple(self._heard_at)

    def tick(self, now: float, *, leaving: bool = False) -> None:
        self._now = now
        if (leaving or now >= self._due_at) and not self._bus_client.trouble:
            self._due_at = now + _REPEAT_S
            self._heard_at = {n: at for n, at in self._heard_at.items() if at > now - _REMEMBER_S}
            subject = self._bus_client.subjects.introductions()
            self._bus_client.bus.publish(subject, fleet.encode(Introduction(self._own, leaving)))

    def _hear(self, data: bytes) -> None:
        with contextlib.suppress(Malformed):
            name, leaving = (said := fleet.decode(Introduction, data)).server, said.leaving
            if leaving:
                self._heard_at.pop(name, None)
                if name == self._own:  # its predecessor's, which has made the others forget it
                    self._due_at = 0.0
            elif name in self._heard_at:
                self._heard_at[name] = self._now
            elif name != self._own and len(self._heard_at) < limits.LOOKED_UP_NAMES:
                self._heard_at[name], self._due_at = self._now, 0.0
