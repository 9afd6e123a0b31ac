"""Typed first-token metadata in a pool's aux slots."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvbus import limits
from kvbus.errors import ErrorCode, TransferError, UsageError
from kvbus.layout import dtypes
from kvbus.layout.memory import Memory
from kvbus.layout.pool import KVPool
from kvbus.scheduling.pages import PageAllocator

MAX_TOP_LOGPROBS = 128

# Magic, has a log-prob, room, output id, cached tokens, log-prob, the lengths of the two lists,
# the hidden state's bytes and its dtype. The lists and the hidden state follow.
_HEADER = struct.Struct("<4s?3xQqqdIII20s")
_MAGIC = b"KVF1"
_CANDIDATE = np.dtype([("id", "<i8"), ("value", "<f8")])


@dataclass(frozen=True, kw_only=True, eq=False)
class FirstToken:
    """What decode needs from prefill, besides the cache.

    Attributes:
        top_logprobs: Up to 128 pairs of (token id, log-prob).
        speculative_topk: Pairs of (token id, probability) for a draft model.
        hidden_state: An array or tensor. It arrives as a flat NumPy array.
        hidden_dtype: Its true dtype, where NumPy has to show it as unsigned integers.
    """

    room: int
    output_id: int
    cached_tokens: int = 0
    logprob: float | None = None
    top_logprobs: Sequence[tuple[int, float]] = ()
    speculative_topk: Sequence[tuple[int, float]] = ()
    hidden_state: Any = None
    hidden_dtype: str | None = None

    @staticmethod
    def nbytes(*, top_logprobs: int = 0, speculative_topk: int = 0, hidden_bytes: int = 0) -> int:
        """The `aux_bytes` that a pool needs for first tokens of up to this size."""
        limits.integer("top_logprobs", top_logprobs, 0, MAX_TOP_LOGPROBS)
        candidates = top_logprobs + limits.integer("speculative_topk", speculative_topk)
        hidden = limits.integer("hidden_bytes", hidden_bytes)
        return _HEADER.size + candidates * _CANDIDATE.itemsize + hidden


class AuxSlots:
    """Allocates a pool's aux slots, and keeps a FirstToken in its first aux buffer."""

    def __init__(self, pool: KVPool) -> None:
        if not pool.aux or pool.aux[0].shape[1] < _HEADER.size:
            raise UsageError(f"first tokens need a pool with aux slots of {_HEADER.size}+ bytes")
        self._rows = pool.aux[0][: pool.aux_slots]
        self._allocator = PageAllocator(pool.aux_slots)

    @property
    def available(self) -> int:
        return self._allocator.available

    def allocate(self) -> int | None:
        """An empty slot, or None if all are taken."""
        slots = self._allocator.allocate(1)
        if slots is None:
            return None
        self._rows[slots[0], : len(_MAGIC)] = 0
        return int(slots[0])

    def free(self, slot: int) -> None:
        try:
            self._allocator.free([limits.integer("slot", slot)])
        except UsageError:
            raise UsageError(f"aux slot {slot!r} is not allocated") from None

    def write(self, slot: int, token: FirstToken) -> None:
        row, packed = self._row(slot), _pack(token)
        if len(packed) > len(row):
            raise UsageError(
                f"this first token takes {len(packed)} bytes, and aux slots have {len(row)}; "
                "size them with FirstToken.nbytes()"
            )
        row[: len(packed)] = np.frombuffer(packed, np.uint8)

    def read(self, slot: int, room: int) -> FirstToken:
        """A copy of the slot's first token. Raises TransferError unless it is `room`'s."""
        row = self._row(slot).tobytes()
        try:
            token = _unpack(row)
        except ValueError:
            reason = f"aux slot {slot} holds no first token, where room {room}'s was expected"
            raise TransferError(ErrorCode.MISMATCH, reason) from None
        if token.room != room:
            reason = f"aux slot {slot} holds the first token of room {token.room}, not of {room}"
            raise TransferError(ErrorCode.MISMATCH, reason)
        return token

    def _row(self, slot: int) -> NDArray[np.uint8]:
        row: NDArray[np.uint8] = self._rows[limits.integer("slot", slot, 0, len(self._rows) - 1)]
        return row


def _pack(token: FirstToken) -> bytes:
    top = _candidates("top_logprobs", token.top_logprobs)
    limits.integer("the length of top_logprobs", len(top), 0, MAX_TOP_LOGPROBS)
    speculative = _candidates("speculative_topk", token.speculative_topk)
    hidden, dtype = _hidden(token)
    header = _HEADER.pack(
        _MAGIC,
        token.logprob is not None,
        limits.integer("room", token.room, 0, limits.ROOM_ID),
        limits.integer("output_id", token.output_id, 0, (1 << 63) - 1),
        limits.integer("cached_tokens", token.cached_tokens, 0, limits.TOKENS_PER_ROOM),
        token.logprob or 0.0,
        len(top),
        len(speculative),
        len(hidden),
        dtype.encode(),
    )
    return b"".join([header, top.tobytes(), speculative.tobytes(), hidden])


def _candidates(what: str, pairs: Sequence[tuple[int, float]]) -> NDArray[Any]:
    try:
        return np.array([(int(token), float(value)) for token, value in pairs], _CANDIDATE)
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"{what} must be pairs of a token id and a number") from None


def _hidden(token: FirstToken) -> tuple[bytes, str]:
    state = token.hidden_state
    if state is None:
        return b"", ""
    memory = Memory.of(state.cpu().contiguous() if hasattr(state, "data_ptr") else np.array(state))
    dtype = dtypes.name_of(token.hidden_dtype or memory.dtype)
    if not dtypes.can_hold(memory.dtype, dtype):
        raise UsageError(f"hidden_state is an array of {memory.dtype}, which can't hold {dtype}")
    return (memory.view().tobytes() if all(memory.shape) else b""), dtype


def _unpack(row: bytes) -> FirstToken:
    magic, has_logprob, room, output_id, cached, logprob, tops, specs, hidden_bytes, name = (
        _HEADER.unpack_from(row)
    )
    if magic != _MAGIC:
        raise ValueError("no magic")
    candidates = np.frombuffer(row, _CANDIDATE, tops + specs, _HEADER.size)
    hidden, dtype = None, name.rstrip(b"\0").decode() or None
    if dtype:
        storage = dtypes.storage(dtypes.name_of(dtype))
        count, at = hidden_bytes // storage.itemsize, _HEADER.size + candidates.nbytes
        hidden = np.frombuffer(row, storage, count, at).copy()
    return FirstToken(
        room=room,
        output_id=output_id,
        cached_tokens=cached,
        logprob=logprob if has_logprob else None,
        top_logprobs=candidates[:tops].tolist(),
        speculative_topk=candidates[tops:].tolist(),
        hidden_state=hidden,
        hidden_dtype=dtype,
    )
