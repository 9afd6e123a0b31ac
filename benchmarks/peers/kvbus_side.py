"""`kvbus bench`'s decode process, with the CPU time of a room measured too."""

from __future__ import annotations

import kvbus
from benchmarks.peers.meter import Sample, metered
from kvbus.tools.bench.sides import DecodeSide

_WAIT_S = 120.0


class MeteredDecodeSide(DecodeSide):
    def receive_metered(
        self, prefill: str, room: int, num_tokens: int, transport: str, pids: list[int]
    ) -> Sample:
        (manager,), (pool,) = self._managers, self._pools
        receiver, pages = manager.receiver(prefill, room), self._scattered(num_tokens)

        def transfer() -> None:
            receiver.init(pages, num_tokens, aux_index=0)
            if receiver.wait(_WAIT_S) is not kvbus.KVPoll.Success:
                receiver.failure_exception()

        sample = metered(pids, transfer)
        if receiver.stats.transport != transport:
            raise kvbus.KVBusError(f"the room took {receiver.stats.transport}, not {transport}")
        receiver.clear()
        intact = pool.holds(room, pages, 0, num_tokens)
        pool.wipe(pages, 0)
        if not (intact and pool.is_clean()):
            raise kvbus.KVBusError(f"room {room} arrived with wrong bytes")
        return sample
