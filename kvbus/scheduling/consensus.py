"""Makes all the ranks that share a request agree on its room's state, by an all-reduce."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvbus.errors import KVBusError, TransferError, UsageError
from kvbus.manager.handles import KVReceiver, KVSender
from kvbus.protocol.states import FINAL, KVPoll

_REASON_BYTES = 1024
_NOBODY = 1 << 62


class GroupPolls(list[KVPoll]):
    """The group's state for each handle.

    `draining[i]` is true while room `i` has failed somewhere, but its pages are not yet safe on
    every rank.
    """

    draining: list[bool]


def poll_and_all_reduce(handles: Sequence[KVSender | KVReceiver], group: Any = None) -> GroupPolls:
    """Poll the same rooms, in the same order, on every rank of a torch.distributed group (gloo).

    Every rank gets the same answer. It is the least non-final state until all ranks are final,
    and then Failed if any failed. So a final answer frees the pages of every rank. One rank's
    error aborts the room on the others, and becomes their `error`.
    """
    polls = GroupPolls()
    polls.draining = []
    if not handles:
        return polls
    collective = _Collective(group)
    states = [handle.poll() for handle in handles]
    errors = [handle.error for handle in handles]  # after the polls, so Failed has its error
    rooms = [handle.room % _NOBODY for handle in handles]
    least, first_failed, all_know, low, minus_high = collective.least(
        [
            [KVPoll.Success if state in FINAL else state for state in states],
            [collective.rank if error else _NOBODY for error in errors],
            [error is not None for error in errors],
            rooms,
            [-room for room in rooms],
        ]
    )
    if (low != -minus_high).any():
        raise UsageError("the ranks of the group did not pass the same rooms in the same order")

    failed = first_failed != _NOBODY
    if unshared := np.flatnonzero(failed & (all_know == 0)).tolist():
        told = [errors[i] if first_failed[i] == collective.rank else None for i in unshared]
        for i, error in zip(unshared, collective.share(told), strict=True):
            handles[i]._fail_with_group(error)
    for state, has_failed in zip(least.tolist(), failed.tolist(), strict=True):
        final = state == KVPoll.Success
        polls.append(KVPoll.Failed if final and has_failed else KVPoll(state))
        polls.draining.append(has_failed and not final)
    return polls


class _Collective:
    """The two all-reduces that `poll_and_all_reduce` makes over a torch.distributed group."""

    def __init__(self, group: Any) -> None:
        try:
            import torch.distributed
        except ImportError:
            raise KVBusError("this needs torch: install kvbus's [torch] extra") from None
        if not torch.distributed.is_initialized():
            raise UsageError("call torch.distributed.init_process_group() first")
        self._torch = torch
        self._group = group
        self.rank = torch.distributed.get_rank(group)

    def least(self, rows: Sequence[Sequence[int]]) -> NDArray[Any]:
        return self._reduce(np.array(rows, np.int64), self._torch.distributed.ReduceOp.MIN)

    def share(self, errors: list[TransferError | None]) -> list[TransferError]:
        """Broadcast errors. Each position is filled by one rank, and is None on the others."""
        rows = np.zeros((len(errors), _REASON_BYTES), np.uint8)
        for row, error in zip(rows, errors, strict=True):
            if error:
                text = f"{error.code}\n{error.message}".encode()[:_REASON_BYTES]
                row[: len(text)] = np.frombuffer(text, np.uint8)
        rows = self._reduce(rows, self._torch.distributed.ReduceOp.MAX)
        texts = (row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in rows)
        return [TransferError(*text.split("\n", 1)) for text in texts]

    def _reduce(self, array: NDArray[Any], operation: Any) -> NDArray[Any]:
        self._torch.distributed.all_reduce(self._torch.from_numpy(array), operation, self._group)
        return array
