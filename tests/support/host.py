"""Some ranks of one instance, driven by plain calls: in this process, or in a child."""

import contextlib
import gc
import os
import resource
import threading
import time

import kvbus
from kvbus.transport.device.copier import Copier
from tests.support import direct
from tests.support.oracle import CANARY, Bank, Shape

PATIENCE_S = 60.0
_unpack = Copier.unpack


def until(condition, what="the condition", timeout=PATIENCE_S):
    """Wait for `condition` to return something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.002)
    return result


def outcome(handle):
    error = handle.error
    return {
        "state": handle.poll().name,
        "code": error and error.code,
        "error": error and str(error),
        "bytes": handle.stats.bytes,
        "transport": handle.stats.transport,
        "aux_path": handle.stats.aux_path,
    }


class Host:
    BANK = Bank

    def __init__(self):
        self.banks, self.managers, self.rooms = [], [], {}

    def start(self, role, name, shapes, options):
        self.close()
        self.banks = [self.BANK(Shape(**shape)) for shape in shapes]
        self.managers = [kvbus.KVManager(role, name, bank.pool, **options) for bank in self.banks]

    def close(self):
        managers, self.managers, self.rooms = self.managers, [], {}
        for manager in managers:
            manager.close(0)

    def collect_garbage(self):
        gc.collect()

    def open(self, room, prefill=None, options=None, dp=0):
        options = options or {}
        self.rooms[room] = [
            (bank, (m.receiver(prefill, room, **options) if prefill else m.sender(room, **options)))
            for bank, m in zip(self.banks, self.managers, strict=True)
            if bank.shape.dp == dp
        ]

    def init(self, room, num_tokens, prefix=0, below_layer=None):
        """Receivers: give scattered pages, and expect the room in them."""
        for bank, receiver in self.rooms[room]:
            lists, slot = bank.lists_for(num_tokens, room + 1), self._slot(bank, room + 1)
            bank.expect(room, lists, num_tokens, slot, prefix, below_layer)
            state = {name: indices for name, indices in lists.items() if name != "kv"}
            receiver.init(lists["kv"], num_tokens, slot, prefix_tokens=prefix, state=state)

    def send(self, room, num_tokens, chunk_pages=1 << 30, only_chunks=1 << 30):
        for bank, sender in self.rooms[room]:
            lists, slot = bank.lists_for(num_tokens, room), self._slot(bank, room)
            last_stage = bank.shape.pp == bank.shape.pp_size - 1
            bank.fill(room, lists, num_tokens, slot if last_stage else None)
            sender.init(num_tokens, slot)
            pages = lists.pop("kv")
            for first in range(0, len(pages), chunk_pages)[:only_chunks]:
                sender.send(pages[first : first + chunk_pages], state=lists)

    def wait(self, room):
        """Each rank's outcome. A receiver's pool is compared at the instant of its Success."""
        outcomes = []
        for bank, handle in self.rooms[room]:
            state = handle.wait(PATIENCE_S)
            received = state is kvbus.KVPoll.Success and isinstance(handle, kvbus.KVReceiver)
            outcomes.append({"wrong": bank.wrong() if received else [], **outcome(handle)})
        return outcomes

    def reach(self, room, state):
        until(lambda: all(handle.poll().name == state for _, handle in self.rooms[room]), state)

    def outcomes(self, room):
        return [outcome(handle) for _, handle in self.rooms[room]]

    def abort(self, room, reason=None):
        for _, handle in self.rooms[room]:
            handle.abort(reason)

    def clear(self, room):
        for _, handle in self.rooms.pop(room):
            handle.clear()

    def wipe(self, *byte):
        for bank in self.banks:
            bank.wipe(*byte)

    def wrong(self):
        return [name for bank in self.banks for name in bank.wrong()]

    def health(self):
        return self.managers[0].health()

    def held(self):
        with open("/proc/self/maps") as maps:
            mapped = sum("memfd:kvbus" in line for line in maps)
        return [threading.active_count(), len(os.listdir("/proc/self/fd")), mapped]

    def bytes_mapped(self, name):
        with open("/proc/self/maps") as maps:
            ranges = [line.split()[0].split("-") for line in maps if name in line]
        return sum(int(end, 16) - int(start, 16) for start, end in ranges)

    def files_held(self, name):
        """Descriptors and mappings of the files with this in their name."""
        count = bool(self.bytes_mapped(name))
        for fd in os.listdir("/proc/self/fd"):
            with contextlib.suppress(FileNotFoundError):
                count += name in os.readlink(f"/proc/self/fd/{fd}")
        return count

    def slots_taken(self):
        """Of ipc's staging, which only prefill has."""
        staging = getattr(
            self.managers[0]._actor.viewer.driver._shared.transports._open["ipc"], "_staging", None
        )
        return sum(staging._taken) if staging else 0

    def limit(self, name, value):
        """As `ulimit` does; None lifts it."""
        which = getattr(resource, name)
        hard = resource.getrlimit(which)[1]
        resource.setrlimit(which, (hard if value is None else value, hard))

    def shift_clocks(self, seconds):
        for name in ("time", "monotonic"):
            setattr(time, name, lambda clock=getattr(time, name): clock() + seconds)  # noqa: B008

    def reach_bytes(self, room):
        """Wait until a receiver's pool has begun to change."""
        bank = self.rooms[room][0][0]
        until(lambda: any((t.view[:, 0, 0, 0] != CANARY).any() for t in bank.tracked), "bytes")

    def await_error(self, room):
        until(lambda: all(handle.error for _, handle in self.rooms[room]), "an error")
        return self.outcomes(room)

    def hold_writes(self, held):
        direct.at_gate.clear()
        direct.gate.clear() if held else direct.gate.set()

    def await_held_write(self):
        assert direct.at_gate.wait(PATIENCE_S)

    def hold_unpacking(self, held):
        """Stop a device pool's next large unpacking just before its kernel is queued."""

        def unpack(copier, span, start, packed):
            if packed.size > 1 << 16:
                direct.at_gate.set()
                direct.gate.wait()
            return _unpack(copier, span, start, packed)

        self.hold_writes(held)
        Copier.unpack = unpack if held else _unpack

    await_held_unpacking = await_held_write

    def _slot(self, bank, seed):
        return None if bank.aux is None else seed % len(bank.aux)
