"""Bare NIXL, through its bindings: `nixl_agent` hides settings that can make it faster."""

from __future__ import annotations

import secrets
from typing import Any

import numpy as np

import kvbus
from benchmarks.peers.engine_side import EngineSide, Grid, Numbers, Settings, addresses
from kvbus.transport.engines.nixl import NixlEngine

_WAKE_US = {"spins": 0, "sleeps": 100_000}


class NixlSide(EngineSide):
    """The side that posts has an agent for each thread, so that they share no lock."""

    def __init__(self, case: dict[str, Any], sends: bool, settings: Settings) -> None:
        super().__init__(case, sends, settings)
        self._nixl = NixlEngine.load()
        posts = sends == (settings["operation"] == "write")
        self._operation = self._nixl.NIXL_WRITE if sends else self._nixl.NIXL_READ
        self._agents = [self._start(posts) for _ in range(len(self.shares) if posts else 1)]

    def describe(self) -> bytes:
        return bytes(self._agents[0].getLocalMD())

    def connect(self, descriptor: bytes, grid: Grid) -> None:
        self._their_grid = grid
        self._prepared = []
        for agent, rows in zip(self._agents, self.shares, strict=True):
            self._peer = agent.loadRemoteMD(descriptor).decode()
            if self.settings["descriptors"] != "unprepared":
                sides = (self._nixl.NIXL_INIT_AGENT, self.grid), (self._peer, grid)
                self._prepared.append([self._prepare(agent, *side, rows) for side in sides])

    def move(self, share: int, own: Numbers, theirs: Numbers) -> None:
        agent, rows = self._agents[share], self.shares[share]
        if self._prepared:
            row_starts = np.arange(len(rows), dtype=np.int32)[:, None] * self.grid.pieces
            own, theirs = (own + row_starts).ravel(), (theirs + row_starts).ravel()
        else:
            own, theirs = addresses(self.grid, rows, own), addresses(self._their_grid, rows, theirs)
        batch = self.settings["batch"] or len(own)
        for at in range(0, len(own), batch):
            request = self._request(share, own[at : at + batch], theirs[at : at + batch])
            status = agent.postXferReq(request, b"")
            while status == self._nixl.NIXL_IN_PROG:
                status = agent.getXferStatus(request)
            agent.releaseXferReq(request)
            if status != self._nixl.NIXL_SUCCESS:
                raise kvbus.KVBusError(f"NIXL's transfer ended with {status}")

    def _start(self, posts: bool) -> Any:
        nixl, settings = self._nixl, self.settings
        progress = settings["poster_progress" if posts else "target_progress"]
        config = nixl.nixlAgentConfig()
        config.useProgThread = progress != "off"
        config.pthrDelay = _WAKE_US.get(progress, 0)
        config.useListenThread = False
        config.syncMode = nixl.NIXL_THREAD_SYNC_NONE
        options = {"ucx_error_handling_mode": settings["error_handling"]}
        if posts and settings["num_threads"]:
            options["num_threads"] = str(settings["num_threads"])
        agent = nixl.nixlAgent(f"bench-{secrets.token_hex(8)}", config)
        agent.createBackend("UCX", options)
        regions = np.array([(at, size, 0) for at, size in self.buffers], np.uint64)
        agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, regions), [])
        return agent

    def _prepare(self, agent: Any, owner: str, grid: Grid, rows: Numbers) -> Any:
        """Every piece of these rows. A strided list is only a shorter way to name them."""
        if self.settings["descriptors"] == "strided":
            size = self.case.piece_bytes
            runs = [(grid.starts[row], size, 0, grid.stride, grid.pieces) for row in rows]
            return agent.prepXferDlist(owner, self._nixl.DRAM_SEG, np.array(runs, np.uint64), [])
        everywhere = addresses(grid, rows, np.arange(grid.pieces))
        return agent.prepXferDlist(owner, self._listed(everywhere), [])

    def _request(self, share: int, own: Numbers, theirs: Numbers) -> Any:
        agent = self._agents[share]
        if self._prepared:
            local, remote = self._prepared[share]
            return agent.makeXferReq(self._operation, local, own, remote, theirs, b"", [], False)
        local, remote = self._listed(own), self._listed(theirs)
        return agent.createXferReq(self._operation, local, remote, self._peer, b"", [])

    def _listed(self, starts: Numbers) -> Any:
        table = np.zeros((len(starts), 3), np.uint64)
        table[:, 0], table[:, 1] = starts, self.case.piece_bytes
        return self._nixl.nixlXferDList(self._nixl.DRAM_SEG, table)
