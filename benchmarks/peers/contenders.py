"""Each contender as the parent sees it: processes that move one verified room when asked."""

from __future__ import annotations

import secrets
import signal
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from benchmarks.peers.engine_side import POOL_OVER_ROOM, Settings, layout_of, pool_pages
from benchmarks.peers.meter import Sample
from kvbus.tools.bench.speed import Case
from kvbus.tools.local.child import Child
from kvbus.tools.local.nats_server import NatsServer

_HERE = "benchmarks.peers"
_ANSWER_S = 120.0
# A stopped child can't notice by itself that its parent has gone.
_DIES_WITH_US = ("setpriv", "--pdeathsig", "KILL")
# glibc keeps its fastest stores for blocks that may be larger than one thread's share.
_FASTEST_MEMCPY = ("env", f"GLIBC_TUNABLES=glibc.cpu.x86_non_temporal_threshold={1 << 20:#x}")


class Contender(ABC):
    """Its processes end with `stack`. It has moved one room, untimed, by the time it is built."""

    _prefix: tuple[str, ...] = _DIES_WITH_US

    def __init__(self, stack: ExitStack, case: Case) -> None:
        self.case = case
        self._stack = stack
        self._children: list[Child] = []

    def sample(self) -> Sample:
        return self._move(secrets.randbits(63))

    @abstractmethod
    def _move(self, room: int) -> Sample: ...

    def _start(self, *sides: tuple[str, dict[str, Any]], quiet: bool = False) -> list[Child]:
        for kind, arguments in sides:
            child = Child(kind.partition(":")[2], kind, arguments, self._prefix, quiet=quiet)
            self._children.append(self._stack.enter_context(child))
        for child in self._children:
            child.result(_ANSWER_S)
        return self._children

    @property
    def _pids(self) -> list[int]:
        return [child.pid for child in self._children]


class Kvbus(Contender):
    def __init__(
        self, stack: ExitStack, case: Case, nats: NatsServer, transport: str, wrapped: bool
    ) -> None:
        super().__init__(stack, case)
        self._name, self._nats, self._transport = f"bench-{secrets.token_hex(4)}", nats, transport
        pool = {"layout": layout_of(case), "pages": pool_pages(case), "wrapped": wrapped}
        shared = {**pool, "block_bytes": 0}
        prefill = {**shared, "name": self._name, "tp": case.prefill_tp}
        prefill["device"] = case.prefill_device
        decode = {**shared, "name": f"{self._name}-d", "tp": 1, "device": case.decode_device}
        self._prefill, self._decode = self._start(
            ("kvbus.tools.bench.sides:PrefillSide", prefill),
            (f"{_HERE}.kvbus_side:MeteredDecodeSide", decode),
        )
        for side in self._children:
            side.call("join", {"nats": nats.url, "transports": [transport]})
        # On shm the receiver maps the sender's pool, and must touch those pages too.
        self._hand_off(secrets.randbits(63), POOL_OVER_ROOM * case.tokens)

    def _move(self, room: int) -> Sample:
        return self._hand_off(room, self.case.tokens)

    def _hand_off(self, room: int, tokens: int) -> Sample:
        self._prefill.call("offer", room, tokens)
        pids = [*self._pids, self._nats.pid]
        sample: Sample = self._decode.call(
            "receive_metered", self._name, room, tokens, self._transport, pids
        )
        self._prefill.call("finish")
        return sample


class Engine(Contender):
    """Stopped between its turns, because an idle progress thread may spin."""

    def __init__(self, stack: ExitStack, case: Case, side: str, settings: Settings) -> None:
        super().__init__(stack, case)
        shared = {"case": asdict(case), "settings": settings}
        sides = ((f"{_HERE}.{side}", {**shared, "sends": sends}) for sends in (True, False))
        source, self._sink = self._start(*sides, quiet=True)
        writes = settings["operation"] == "write"
        self._poster, self._target = (source, self._sink) if writes else (self._sink, source)
        self._poster.call("meet", *self._target.call("introduction"))
        self.sample()

    def _move(self, room: int) -> Sample:
        for child in self._children:
            child.signal(signal.SIGCONT)
        self._poster.call("draw_pages", room)
        self._poster.begin("transfer", self._target.call("draw_pages", room), self._pids)
        sample: Sample = self._poster.result(_ANSWER_S)
        self._sink.call("check", room)
        for child in self._children:
            child.signal(signal.SIGSTOP)
        return sample


class Copy(Contender):
    """One process that copies a contiguous block. `side` is its class in `block_sides`."""

    _prefix = (*_DIES_WITH_US, *_FASTEST_MEMCPY)

    def __init__(self, stack: ExitStack, case: Case, side: str, **arguments: Any) -> None:
        super().__init__(stack, case)
        self._start((f"{_HERE}.block_sides:{side}", {"nbytes": case.kv_bytes, **arguments}))
        self.sample()

    def _move(self, room: int) -> Sample:
        sample: Sample = self._children[0].call("transfer", room)
        return sample


class Stream(Contender):
    def __init__(self, stack: ExitStack, case: Case) -> None:
        super().__init__(stack, case)
        self._sender, self._receiver = self._start(
            (f"{_HERE}.block_sides:StreamSender", {"nbytes": case.kv_bytes}),
            (f"{_HERE}.block_sides:StreamReceiver", {"nbytes": case.kv_bytes}),
        )
        self._sender.call("connect", self._receiver.call("listen"))
        self._receiver.call("accept")
        self.sample()

    def _move(self, room: int) -> Sample:
        self._sender.call("fill", room)
        self._sender.begin("send_when_asked")
        sample: Sample = self._receiver.call("receive", room, self._pids)
        self._sender.result()
        return sample
