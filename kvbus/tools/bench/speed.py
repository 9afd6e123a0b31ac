"""Times hand-offs between two processes, in turns with memcpy and a plain TCP stream."""

from __future__ import annotations

import os
import secrets
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import kvbus
from kvbus.layout.memory import in_host_memory
from kvbus.layout.model import heads_of
from kvbus.services import devices
from kvbus.tools.local.child import Child

HEAD_DIM = 128
_ITEM_BYTES = 2 * HEAD_DIM
_POOL_OVER_ROOM = 2
_SIDES = "kvbus.tools.bench.sides"


@dataclass(frozen=True)
class Case:
    """The shape of a room, and of the two sides that it moves between."""

    name: str
    page_size: int = 16
    prefill_tp: int = 1
    decode_tp: int = 1
    tokens: int = 2048
    layers: int = 32
    kv_heads: int = 8
    wrapped: bool = False
    prefill_device: str = devices.HOST
    decode_device: str = devices.HOST

    @property
    def kv_bytes(self) -> int:
        return 2 * self.layers * self.tokens * self.kv_heads * _ITEM_BYTES

    @property
    def fragment_bytes(self) -> int:
        """The contiguous run that the two sides have in common."""
        held = {
            len(heads_of(self.kv_heads, kvbus.Rank(tp_size=size)))
            for size in (self.prefill_tp, self.decode_tp)
        }
        return min(held) * _ITEM_BYTES * (self.page_size if len(held) == 1 else 1)

    def check_fits(self) -> None:
        """Refuse a shape that would end with the kernel killing something."""
        page_rows = kvbus.page_count(self.tokens, self.page_size) * self.page_size
        sides = (self.prefill_tp, self.prefill_device), (self.decode_tp, self.decode_device)
        # A GPU refuses what it can't hold.
        heads = sum(max(self.kv_heads, tp) for tp, device in sides if in_host_memory(device))
        pools = _POOL_OVER_ROOM * 2 * self.layers * page_rows * heads * _ITEM_BYTES
        needed = pools + 3 * self.kv_bytes
        if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
            raise kvbus.UsageError(
                f"this shape needs {needed / 1e9:.0f} GB, and the machine has {memory / 1e9:.0f}"
            )


CASES = {"A": Case("A"), "B": Case("B", page_size=1), "C": Case("C", prefill_tp=4)}


def measure(
    case: Case,
    transports: Sequence[str | None],
    repeats: int,
    options: dict[str, Any],
    tick: Callable[[], None],
) -> Iterator[dict[str, Any]]:
    """Yield the medians for each transport. None stands for the one that kvbus chooses.

    `tick` is called `repeats + 1` times for each.
    """
    name = f"bench-{secrets.token_hex(4)}"
    with (
        _side("PrefillSide", f"{name}-p", case, case.prefill_tp, case.prefill_device) as prefill,
        _side("DecodeSide", f"{name}-d", case, case.decode_tp, case.decode_device) as decode,
    ):
        prefill.ready()
        decode.ready()
        for transport in transports:
            for side in (prefill, decode):
                side.call("join", {**options, "transports": transport and [transport]})
            # A long-lived service has touched all of its pages, so warm up with a room that does.
            _hand_off(prefill, decode, _POOL_OVER_ROOM * case.tokens)
            tick()
            runs = []
            for _ in range(repeats):
                runs.append({**_hand_off(prefill, decode, case.tokens), **_limits(prefill, decode)})
                tick()
            yield _summary(case, runs)


def _side(kind: str, name: str, case: Case, tp: int, device: str) -> Child:
    layout = {"layers": case.layers, "kv_heads": case.kv_heads, "page_size": case.page_size}
    arguments = {
        "name": name,
        "layout": {**layout, "head_dim": HEAD_DIM, "dtype": "bfloat16"},
        "tp": tp,
        "pages": _POOL_OVER_ROOM * kvbus.page_count(case.tokens, case.page_size),
        "block_bytes": case.kv_bytes,
        "wrapped": case.wrapped,
        "device": device,
    }
    return Child(name, f"{_SIDES}:{kind}", arguments)


def _hand_off(prefill: Child, decode: Child, num_tokens: int) -> dict[str, Any]:
    room = secrets.randbits(64)
    prefill.call("offer", room, num_tokens)
    run: dict[str, Any] = decode.call("receive", prefill.name, room, num_tokens)
    prefill.call("finish")
    return run


def _limits(prefill: Child, decode: Child) -> dict[str, float]:
    memcpy_s = decode.call("time_memcpy")
    prefill.begin("stream", decode.call("listen"))
    stream_s = decode.call("time_stream")
    prefill.result()
    return {"memcpy_s": memcpy_s, "stream_s": stream_s}


def _summary(case: Case, runs: list[dict[str, Any]]) -> dict[str, Any]:
    seconds, memcpy_s, stream_s = (
        statistics.median(run[key] for run in runs) for key in ("seconds", "memcpy_s", "stream_s")
    )
    rate = runs[0]["bytes"] / seconds / 1e9
    memcpy, stream = case.kv_bytes / memcpy_s / 1e9, case.kv_bytes / stream_s / 1e9
    return {
        **asdict(case),
        "piece_bytes": case.fragment_bytes,
        "transport": runs[0]["transport"],
        "bytes": runs[0]["bytes"],
        "repeats": len(runs),
        "seconds": seconds,
        "gb_per_s": rate,
        "memcpy_gb_per_s": memcpy,
        "tcp_stream_gb_per_s": stream,
        "over_memcpy": rate / memcpy,
        "over_tcp_stream": rate / stream,
    }
