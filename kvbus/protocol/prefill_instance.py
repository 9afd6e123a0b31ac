"""A prefill name that a decode rank receives from: finds each room its DP group."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from kvbus.layout.moves import mismatch
from kvbus.messages.wire import Locate, Located, Presence
from kvbus.protocol.instance_view import HOLDER, InstanceView, RankInfo
from kvbus.protocol.prefill_group import PrefillGroup
from kvbus.protocol.receiver import ReceiverRoom

if TYPE_CHECKING:
    from kvbus.protocol.decode import DecodeNode

LOCATE_AGAIN_S = 0.5
_BYTES_PER_LOCATED_ROOM = 32


class PrefillInstance(InstanceView):
    """Holds each room that names this instance until the room is bound to all of its senders.

    A room is *placed* once its DP group is known, and that `PrefillGroup` then binds it.
    """

    _node: DecodeNode

    def __init__(self, node: DecodeNode, name: str) -> None:
        super().__init__(node, name)
        self.unbound: dict[int, ReceiverRoom] = {}
        self._unplaced: dict[int, ReceiverRoom] = {}  # those whose DP group is not known yet
        self._to_locate: list[ReceiverRoom] = []
        self._groups: dict[int, PrefillGroup] = {}
        self._remembered: set[int] = set()  # incarnations whose pairings ended for being idle

    def __str__(self) -> str:
        role = "decode" if self.name.startswith(HOLDER) else "prefill"
        return f"{role} {self.name.removeprefix(HOLDER)!r}"

    @property
    def in_use(self) -> bool:
        return bool(self.unbound) or not all(group.idle for group in self._groups.values())

    def add(self, room: ReceiverRoom) -> None:
        first = not self.unbound
        self.unbound[room.ticket] = self._unplaced[room.ticket] = room
        self._place(room)
        if first and room.instance:
            self.seek()

    def remove(self, room: ReceiverRoom) -> None:
        del self.unbound[room.ticket]
        if self._unplaced.pop(room.ticket, None) is None:
            for group in self._groups.values():
                group.remove(room)

    def located(self, located: Located) -> None:
        for ticket in located.tickets:
            if (room := self._unplaced.get(ticket)) and room.dp is None:
                room.located(located.dp)
                self._place(room)

    def lost(self, group: PrefillGroup, incarnation: int) -> None:
        if incarnation not in self._remembered:
            self.forget(incarnation)
        if not group.idle:
            self.seek()

    def remember(self, incarnation: int) -> None:
        """Keep a rank in view without a pairing, so that a room names its death promptly."""
        in_view = {rank.incarnation for rank in self.ranks.values()}
        self._remembered = (self._remembered | {incarnation}) & in_view

    def recall(self, incarnation: int) -> bool:
        """Whether the rank was remembered. From now on its new pairing stands for it."""
        remembered = incarnation in self._remembered
        self._remembered.discard(incarnation)
        return remembered

    def why_unbound(self, room: ReceiverRoom) -> str:
        for group in self._groups.values():
            if room.ticket in group.waiting:
                return group.why_unbound()
        if self._prefill:
            return f"no DP rank of {self} opened it"
        if self.latest and self.latest.role == "decode":
            return f"{self.name!r} is a decode instance, not a prefill instance"
        cluster = self._node.config.cluster
        if self.name.startswith(HOLDER):
            return f"there is no {self} with role 'both' in cluster {cluster!r}"
        return f"no prefill instance answers to {self.name!r} in cluster {cluster!r}"

    def close(self) -> None:
        super().close()
        self._node.timers.cancel(self._locate_new)
        self._node.timers.cancel(self._locate_all)

    @property
    def _prefill(self) -> Presence | None:
        return self.latest if self.latest and self.latest.role == "prefill" else None

    @property
    def _missing_someone(self) -> bool:
        groups = self._groups.values()
        return bool(self._unplaced) or any(group.vacant and group.active for group in groups)

    @property
    def _worth_keeping(self) -> bool:
        return self.in_use or any(r.incarnation in self._remembered for r in self.ranks.values())

    def _rank_found(self, rank: RankInfo) -> None:
        if self._prefill is None:
            return
        group = self._groups.get(rank.presence.position.dp)
        if group and not group.idle:
            group.rank_found(rank)
        for room in list(self._unplaced.values()):
            self._place(room, locate=False)

    def _replaced(self) -> None:
        groups, self._groups, self._unplaced = self._groups, {}, dict(self.unbound)
        for group in groups.values():
            group.dissolve()

    def _place(self, room: ReceiverRoom, *, locate: bool = True) -> None:
        prefill = self._prefill
        if prefill is None:
            return
        dp, dp_size = room.dp, prefill.position.dp_size
        if dp is None and dp_size > 1 and not prefill.dp_follows_room:
            if locate:
                self._to_locate.append(room)
                self._node.timers.ensure(self._locate_new, 0.0)
            self._node.timers.ensure(self._locate_all, LOCATE_AGAIN_S if locate else 0.0)
            return
        dp = room.id % dp_size if dp is None else dp
        if dp >= dp_size:
            name = self.name.removeprefix(HOLDER)
            reason = f"room {room.id} names DP rank {dp}, but {name!r} has dp_size {dp_size}"
            room.fail(mismatch(reason))
            room.forget()
            return
        del self._unplaced[room.ticket]
        self._join_group(room, dp, prefill)

    def _join_group(self, room: ReceiverRoom, dp: int, prefill: Presence) -> None:
        if dp not in self._groups:
            position = replace(prefill.position, dp=dp)
            self._groups[dp] = PrefillGroup(self._node, self, position)
        group = self._groups[dp]
        was_idle = group.idle
        group.add(room)
        if was_idle:
            for (found_dp, _, _), rank in list(self.ranks.items()):
                if found_dp == dp:
                    group.rank_found(rank)
            self.seek()

    def _locate_new(self) -> None:
        rooms, self._to_locate = self._to_locate, []
        self._locate(rooms)

    def _locate_all(self) -> None:
        if self._unplaced and self._prefill:
            self._locate(list(self._unplaced.values()))
            self._node.timers.set(self._locate_all, LOCATE_AGAIN_S)

    def _locate(self, rooms: list[ReceiverRoom]) -> None:
        step = self._node.config.datagram_bytes // _BYTES_PER_LOCATED_ROOM
        for at in range(0, len(rooms), step):
            wanted = tuple((room.ticket, room.id) for room in rooms[at : at + step])
            self._node.driver.publish(
                self._node.subjects.find(self.name), Locate(self.name, wanted)
            )
