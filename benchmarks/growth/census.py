"""Counts what the production nodes put on the bus, for each room and when they are idle."""

from __future__ import annotations

import gc
import math
from dataclasses import dataclass

from benchmarks.growth.simulated import TP, WAVE_S, Cluster

PREFILLS_OF_A_DECODE = 2
FEWEST_RANKS = 2 * TP * PREFILLS_OF_A_DECODE
QUIET_S = 10.0  # after a room, by when its pairings have gone quiet
_WINDOW_S = 2.0
_FEWEST_ROOMS = 32  # to average over, since timing decides whether an acknowledgement travels alone


@dataclass(frozen=True)
class Census:
    """Messages on the bus, when each decode instance uses `PREFILLS_OF_A_DECODE` prefills."""

    ranks: int
    pairings: int
    for_each_room: float  # beside the heartbeats of pairings in use
    for_a_lone_room: float  # with the heartbeats from when it wakes its pairings until they rest
    to_make_a_pairing: float
    each_second_in_use: float  # for two instances that keep exchanging rooms
    each_second_for_a_rank: float  # when all is quiet


@dataclass(frozen=True)
class IdleMesh:
    """What a rank sends and receives each second, once every decode has used every prefill."""

    ranks: int
    pairings: int
    mean: float
    most: float  # of any one rank


def take(ranks: int) -> Census:
    """Half of the ranks are prefill. A room's cost is what a busy time has over an idle one."""
    cluster, offsets = Cluster(ranks), range(PREFILLS_OF_A_DECODE)
    rooms, waves_s = len(offsets) * cluster.instances, len(offsets) * WAVE_S
    first, lone = (cluster.count(QUIET_S, offsets).carried for _ in range(2))
    quiet = cluster.count(_WINDOW_S).carried / _WINDOW_S
    cluster.count(_WINDOW_S - waves_s, offsets)  # wakes the pairings
    turns = math.ceil(_FEWEST_ROOMS / rooms)
    busy = between_rooms = 0.0
    for _ in range(turns):
        busy += cluster.count(_WINDOW_S - waves_s, offsets).carried / turns
        between_rooms += cluster.count(_WINDOW_S).carried / turns
    return Census(
        ranks=ranks,
        pairings=cluster.pairings,
        for_each_room=(busy - between_rooms) / rooms,
        for_a_lone_room=(lone - quiet * (waves_s + QUIET_S)) / rooms,
        to_make_a_pairing=(first - lone) / cluster.pairings,
        each_second_in_use=(between_rooms / _WINDOW_S - quiet) / rooms,
        each_second_for_a_rank=quiet / ranks,
    )


def idle_mesh(ranks: int) -> IdleMesh:
    """Counts for `QUIET_S`, from `QUIET_S` after the last room."""
    cluster = Cluster(ranks)
    try:
        for offset in range(cluster.instances):
            cluster.count(0.0, [offset])
            gc.collect()
            gc.freeze()  # or each full collection would walk all the pairings so far
        cluster.count(QUIET_S - WAVE_S)  # a wave's rooms end early in its time
        traffic = cluster.count(QUIET_S)
    finally:
        gc.unfreeze()
    by_rank = traffic.sent + traffic.received
    mean, most = by_rank.total() / ranks, max(by_rank.values())
    return IdleMesh(ranks, cluster.pairings, mean / QUIET_S, most / QUIET_S)
