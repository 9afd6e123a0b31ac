"""Every NATS subject that kvbus uses."""

from __future__ import annotations

import re

from kvbus.layout.spec import Position

_UNSAFE = re.compile(rb"[^A-Za-z0-9_-]")


def token(text: str) -> str:
    """Any text as one subject token. Different texts stay different, and none is a wildcard."""
    return _UNSAFE.sub(lambda match: b"%%%02X" % match[0][0], text.encode()).decode()


class Subjects:
    """The names of one cluster's NATS subjects, which all start with `kvbus.CLUSTER`."""

    def __init__(self, cluster: str) -> None:
        self._root = f"kvbus.{token(cluster)}"

    def inbox(self, incarnation: int) -> str:
        return f"{self._root}.rank.{incarnation:016x}"

    def replies(self, incarnation: int) -> str:
        """The prefix of a rank's request inboxes."""
        return f"{self._root}.reply.{incarnation:016x}"

    def find(self, name: str) -> str:
        """Heard by every rank that answers to `name`."""
        return f"{self._root}.find.{token(name)}"

    def news(self, name: str) -> str:
        """Where ranks that answer to `name` announce that they start and stop."""
        return f"{self._root}.news.{token(name)}"

    def seat(self, role: str, instance: str, position: Position) -> str:
        place = f"{position.dp}-{position.pp}-{position.tp}"
        return f"{self._root}.seat.{role}.{token(instance)}.{place}"

    def metrics(self, incarnation: int | None = None) -> str:
        """Where one rank reports, or a wildcard for all."""
        return f"{self._root}.metrics.{'*' if incarnation is None else f'{incarnation:016x}'}"

    def control(self, instance: str | None) -> str:
        """Heard by every rank of an instance, or of the cluster."""
        return f"{self._root}.control.{'all' if instance is None else 'named.' + token(instance)}"

    def agent(self, role: str, name: str) -> str:
        """Heard by the agent of a server that has this name, or ranks of this name."""
        return f"{self._root}.control.server.{role}.{token(name)}"

    def agents(self) -> str:
        """Heard by every server's agent."""
        return f"{self._root}.control.servers"

    def introductions(self) -> str:
        """Where agents tell each other their names. No name has this token."""
        return f"{self._root}.find.%servers"

    def server_reports(self) -> str:
        """Where servers are announced to metrics services, without their secrets."""
        return f"{self._root}.news.%servers"

    def operator(self, operator_id: int) -> str:
        """Where the answers to one operator's orders go."""
        return f"{self._root}.operator.{operator_id:016x}"

    def workers(self) -> str:
        """Where servers are announced."""
        return f"{self._root}.workers"
