"""Bare Mooncake over TCP."""

from __future__ import annotations

import os
from typing import Any

import kvbus
from benchmarks.peers.engine_side import EngineSide, Grid, Numbers, Settings, addresses
from kvbus.transport.engines.mooncake import MooncakeEngine


class MooncakeSide(EngineSide):
    def __init__(self, case: dict[str, Any], sends: bool, settings: Settings) -> None:
        super().__init__(case, sends, settings)
        os.environ["MC_FORCE_TCP"] = "1"
        os.environ.update({k: str(v) for k, v in settings.items() if k.startswith("MC_") and v})
        self._engine = MooncakeEngine.load().TransferEngine()
        _succeed("start", self._engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        starts, sizes = zip(*self.buffers, strict=True)
        _succeed("register", self._engine.batch_register_memory(list(starts), list(sizes)))

    def describe(self) -> str:
        return f"127.0.0.1:{self._engine.get_rpc_port()}"

    def connect(self, descriptor: str, grid: Grid) -> None:
        self._peer, self._their_grid = descriptor, grid
        self._sizes = [self.case.fragment_bytes] * self.settings["batch"]

    def move(self, share: int, own: Numbers, theirs: Numbers) -> None:
        engine, rows, batch = self._engine, self.shares[share], len(self._sizes)
        post = engine.batch_transfer_sync_write if self.sends else engine.batch_transfer_sync_read
        local = addresses(self.grid, rows, own).tolist()
        remote = addresses(self._their_grid, rows, theirs).tolist()
        for at in range(0, len(local), batch):
            part = local[at : at + batch]
            code = post(self._peer, part, remote[at : at + batch], self._sizes[: len(part)])
            _succeed("transfer", code)


def _succeed(what: str, code: int) -> None:
    if code:
        raise kvbus.KVBusError(f"Mooncake could not {what} (code {code})")
