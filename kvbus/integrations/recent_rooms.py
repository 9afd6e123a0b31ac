"""A rank's latest rooms, by the engine's own ids for their requests, and how each has ended."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass

from kvbus import KVManager, TransferError, control

_REMEMBERED = 4096


@dataclass
class RoomNote:
    """What is known of one room. `state` is "open", "succeeded" or "failed"."""

    request_id: str = ""
    state: str = "open"
    code: str = ""
    reason: str = ""


class RecentRooms:
    """It answers `kvbus why` for a request's id. All else belongs to the engine's thread."""

    def __init__(self, manager: KVManager) -> None:
        self._notes: OrderedDict[int, RoomNote] = OrderedDict()
        manager.on_command(control.FindRooms, self._find)

    def get(self, room: int) -> RoomNote | None:
        return self._notes.get(room)

    def note(self, room: int) -> RoomNote:
        if room not in self._notes:
            if len(self._notes) >= _REMEMBERED:
                self._notes.popitem(last=False)
            self._notes[room] = RoomNote()
        return self._notes[room]

    def ended(self, room: int, error: TransferError | None) -> None:
        note = self.note(room)
        note.state = "failed" if error else "succeeded"
        note.code, note.reason = (str(error.code), error.message) if error else ("", "")

    def _find(self, query: control.FindRooms, deadline: float) -> list[str]:
        """Both engines join more to the id that they were given, before and after, with dashes."""
        notes = list(self._notes.items())  # in one step, as the engine's thread may add to it
        wanted = f"-{query.request_id}-"
        return [str(room) for room, note in notes if wanted in f"-{note.request_id}-"]
