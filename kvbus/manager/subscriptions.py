"""Shares a rank's one NATS connection between its nodes."""

from __future__ import annotations

from kvbus.messages.bus import Bus


class Subscriptions:
    """Which nodes listen to each subject, by their incarnations. It lives on the actor's thread."""

    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self._listeners: dict[str, tuple[int, ...]] = {}

    def add(self, incarnation: int, subject: str) -> None:
        if incarnation not in (listeners := self.of(subject)):
            self._listeners[subject] = (*listeners, incarnation)
            self.bus.subscribe(subject)

    def remove(self, incarnation: int, subject: str) -> None:
        if others := tuple(n for n in self._listeners.pop(subject, ()) if n != incarnation):
            self._listeners[subject] = others
        else:
            self.bus.unsubscribe(subject)

    def of(self, subject: str) -> tuple[int, ...]:
        return self._listeners.get(subject, ())
