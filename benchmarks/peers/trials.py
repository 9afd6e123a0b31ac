"""Finds an engine's best settings for one case, by trying one change at a time."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.peers.contenders import Engine
from benchmarks.peers.engine_side import Settings
from kvbus import KVBusError
from kvbus.tools.bench.speed import Case
from kvbus.transport.copy import most_threads

TOKEN_STEP = 16  # whole pages in every case
_TRIAL_ROOMS = 3
_TRIAL_TOKENS = 512
_HOPELESS = 0.5  # of the best rate so far

Trial = dict[str, Any]


@dataclass(frozen=True)
class Candidates:
    """The settings to try for one engine."""

    side: str
    first: Settings
    changes: list[Settings]  # each is kept if it beats the best so far
    trial_fragments: int  # an engine's time goes by fragments, so this bounds a trial's
    longest_room_s: float = 5.0
    listens_everywhere: bool = True  # so it must run in a network namespace


@dataclass(frozen=True)
class Choice:
    settings: Settings
    case: Case  # with fewer tokens, if the engine is too slow for all of them
    trials: list[Trial]


_THREADS = most_threads()
_NIXL = {
    "descriptors": "strided",
    "operation": "write",
    "threads": 1,
    "num_threads": 0,
    "batch": 0,
    "poster_progress": "off",
    "target_progress": "spins",
    "error_handling": "peer",
}
_NIXL_CHANGES: list[Settings] = [
    {"error_handling": "none"},
    {"target_progress": "sleeps"},
    {"batch": 1024},
    {"operation": "read"},
    # A spinning target would take a core from these.
    {"threads": _THREADS, "target_progress": "sleeps"},
    {"threads": 1, "num_threads": _THREADS, "batch": 0, "target_progress": "sleeps"},
    {"poster_progress": "spins"},
    {"descriptors": "prepared"},
    {"descriptors": "unprepared"},
]
_TCP_SEGMENTS = {"UCX_TLS": "tcp", "UCX_TCP_TX_SEG_SIZE": "64k", "UCX_TCP_RX_SEG_SIZE": "256k"}
_PATIENT = {"MC_TCP_ADMISSION_TIMEOUT_MS": "60000"}  # or a busy machine fails a full batch
# UCX queues a copy and an event for each fragment, so no batch is longer than a trial's whole room.
_DEVICE_PIECES = 32768
_NIXL_DEVICE = {
    **_NIXL,
    "batch": _DEVICE_PIECES,
    "target_progress": "sleeps",
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",  # or, without NVLink, reads may go through the host
    "environment": {"UCX_NET_DEVICES": "lo"},
}
_NIXL_DEVICE_CHANGES: list[Settings] = [
    {"error_handling": "none"},
    {"target_progress": "spins"},
    {"operation": "read"},
    {"batch": 1024},
    {"batch": 128},
    {"UCX_CUDA_IPC_MAX_STREAMS": 1},
    {"UCX_CUDA_IPC_MAX_POLL": 256},
    {"threads": _THREADS},
    {"threads": 1, "num_threads": _THREADS, "batch": _DEVICE_PIECES},
    {"poster_progress": "spins"},
    {"descriptors": "prepared"},
    {"descriptors": "unprepared"},
]

ENGINES = {
    "nixl-device": Candidates(
        "nixl_side:NixlSide",
        _NIXL_DEVICE,
        _NIXL_DEVICE_CHANGES,
        _DEVICE_PIECES,
        longest_room_s=30.0,
        listens_everywhere=False,
    ),
    "nixl-host": Candidates(
        "nixl_side:NixlSide", {**_NIXL, "environment": {}}, _NIXL_CHANGES, 32768
    ),
    "nixl-tcp": Candidates(
        "nixl_side:NixlSide",
        {**_NIXL, "environment": _TCP_SEGMENTS},
        [{"environment": {"UCX_TLS": "tcp"}}, *_NIXL_CHANGES],
        16384,
    ),
    "mooncake-tcp": Candidates(
        "mooncake_side:MooncakeSide",
        {"operation": "write", "threads": 1, "batch": 1024, "environment": _PATIENT},
        [
            {"MC_TCP_ENABLE_CONNECTION_POOL": 1},
            {"batch": 2048},  # the most that its queues take by default
            {"batch": 4096, "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": 4096},
            {"batch": 256},
            {"MC_TCP_LANES_PER_PEER": 1},
            {"MC_TCP_LANES_PER_PEER": 16},
            {"operation": "read"},
            {"threads": _THREADS, "batch": 2048 // _THREADS},
        ],
        4096,
        longest_room_s=1.0,
    ),
}


def choose(candidates: Candidates, case: Case, tell: Callable[[str], None]) -> Choice:
    fragments_per_token = case.kv_bytes / case.fragment_bytes / case.tokens
    small = _at_most(case, min(_TRIAL_TOKENS, candidates.trial_fragments / fragments_per_token))
    best, best_rate, trials = candidates.first, 0.0, []
    for change in ({}, *candidates.changes):
        settings = {**best, **change}
        if any(trial["settings"] == settings for trial in trials):
            continue
        trial = _try(candidates.side, small, settings, best_rate)
        trials.append(trial)
        outcome = trial.get("error") or f"{trial['gb_per_s']:.3g} GB/s"
        tell(f"{change or 'to begin with'}: {outcome}")
        if trial.get("gb_per_s", 0.0) > best_rate:
            best, best_rate = settings, trial["gb_per_s"]
    if not best_rate:
        raise KVBusError(f"no setting of {candidates.side} works: {trials[0]['error']}")
    return winner(candidates, case, trials)


def winner(candidates: Candidates, case: Case, trials: list[Trial]) -> Choice:
    best = max(trials, key=lambda trial: trial.get("gb_per_s", 0.0))
    tokens_per_s = best["gb_per_s"] * 1e9 * case.tokens / case.kv_bytes
    tokens = candidates.longest_room_s * tokens_per_s
    return Choice(best["settings"], _at_most(case, tokens), trials)


def _try(side: str, case: Case, settings: Settings, best_rate: float) -> Trial:
    trial = {"settings": settings, "tokens": case.tokens}
    try:
        with ExitStack() as stack:
            engine = Engine(stack, case, side, settings)
            # Noise only ever adds time, so the fastest room says most about a setting.
            rate = 0.0
            for rooms in range(1, _TRIAL_ROOMS + 1):
                rate = max(rate, case.kv_bytes / engine.sample()["seconds"] / 1e9)
                if rooms > 1 and rate < _HOPELESS * best_rate:
                    break
    except KVBusError as error:
        return {**trial, "error": str(error)}
    return {**trial, "gb_per_s": rate}


def _at_most(case: Case, tokens: float) -> Case:
    whole = max(1, int(tokens // TOKEN_STEP)) * TOKEN_STEP
    return replace(case, tokens=min(case.tokens, whole))
