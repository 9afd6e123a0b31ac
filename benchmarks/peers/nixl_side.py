"""Bare NIXL, through its bindings: `nixl_agent` hides settings that can make it faster."""

from __future__ import annotations

import os
import secrets
from typing import Any, NamedTuple

import numpy as np

import kvbus
from benchmarks.peers.engine_side import EngineSide, Grid, Numbers, Settings, addresses
from kvbus.layout.memory import in_host_memory
from kvbus.services import devices
from kvbus.transport.engines.nixl import NixlEngine

_WAKE_US = {"spins": 0, "sleeps": 100_000}


class _Place(NamedTuple):
    """Where a side's pools are, in NIXL's terms."""

    segment: Any
    device: int


class NixlSide(EngineSide):
    """The side that posts has an agent for each thread, so that they share no lock.

    Every thread that calls NIXL has the pools' device set, or UCX would not use CUDA IPC.
    """

    def __init__(self, case: dict[str, Any], sends: bool, settings: Settings) -> None:
        # CUDA IPC can't export torch's expandable segments, and UCX would fall back in silence.
        for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
            os.environ.pop(name, None)
        os.environ.update({k: str(v) for k, v in settings.items() if k.startswith("UCX_")})
        super().__init__(case, sends, settings)
        self._nixl = NixlEngine.load()
        self._own = self._place(self.device.name)
        self._theirs = self._place(self.case.decode_device if sends else self.case.prefill_device)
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
                own = self._prepare(agent, self._nixl.NIXL_INIT_AGENT, self._own, self.grid, rows)
                theirs = self._prepare(agent, self._peer, self._theirs, grid, rows)
                self._prepared.append((own, theirs))

    def move(self, share: int, own: Numbers, theirs: Numbers) -> None:
        agent, rows = self._agents[share], self.shares[share]
        if self._prepared:
            row_starts = np.arange(len(rows), dtype=np.int32)[:, None] * self.grid.fragments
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

    def _place(self, device: str) -> _Place:
        if in_host_memory(device):
            return _Place(self._nixl.DRAM_SEG, 0)
        return _Place(self._nixl.VRAM_SEG, devices.number(device))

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
        regions = np.array([(at, size, self._own.device) for at, size in self.buffers], np.uint64)
        agent.registerMem(nixl.nixlRegDList(self._own.segment, regions), [])
        return agent

    def _prepare(self, agent: Any, owner: str, place: _Place, grid: Grid, rows: Numbers) -> Any:
        """Every fragment of these rows. A strided list is only a shorter way to name them."""
        if self.settings["descriptors"] == "strided":
            size = self.case.fragment_bytes
            runs = [
                (grid.starts[row], size, place.device, grid.stride, grid.fragments) for row in rows
            ]
            return agent.prepXferDlist(owner, place.segment, np.array(runs, np.uint64), [])
        everywhere = addresses(grid, rows, np.arange(grid.fragments))
        return agent.prepXferDlist(owner, self._listed(place, everywhere), [])

    def _request(self, share: int, own: Numbers, theirs: Numbers) -> Any:
        agent = self._agents[share]
        if self._prepared:
            local, remote = self._prepared[share]
            return agent.makeXferReq(self._operation, local, own, remote, theirs, b"", [], False)
        local, remote = self._listed(self._own, own), self._listed(self._theirs, theirs)
        return agent.createXferReq(self._operation, local, remote, self._peer, b"", [])

    def _listed(self, place: _Place, starts: Numbers) -> Any:
        table = np.zeros((len(starts), 3), np.uint64)
        table[:, 0], table[:, 1], table[:, 2] = starts, self.case.fragment_bytes, place.device
        return self._nixl.nixlXferDList(place.segment, table)
