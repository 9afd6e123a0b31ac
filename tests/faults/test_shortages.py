"""A rank that is short of descriptors, of address space, or of room in a message."""

import gc
import os
import traceback

import numpy as np
import psutil
import pytest

import kvbus
from kvbus.protocol.receiver import ReceiverRoom
from tests.support.fleet import begin, fails, grid, hand_off
from tests.support.host import until

GIB = 1 << 30
LAYOUT = kvbus.KVLayout.mla(layers=1, latent_dim=512, dtype="float16", page_size=1024)


@pytest.mark.parametrize("transports", [["shm"], ["tcp"], ["shm", "tcp"]], ids="+".join)
def test_both_sides_say_that_prefill_is_out_of_descriptors(fleet, transports):
    prefill = fleet.start("prefill", "p0", on=fleet.remote(), transports=transports)
    decode = fleet.start("decode", "d0", transports=transports)
    prefill.open(1)
    prefill.send(1, 20)
    taken = {int(fd) for fd in os.listdir(f"/proc/{prefill.child.pid}/fd")}
    prefill.limit("RLIMIT_NOFILE", min(set(range(len(taken) + 1)) - taken))
    decode.open(1, "p0")
    fails(1, "transport", ["out of file descriptors", "ulimit -n"], decode, prefill)
    assert "another host" not in decode.outcomes(1)[0]["error"]
    prefill.limit("RLIMIT_NOFILE", None)
    until(lambda: decode.health().peers == 0, "the refusal to lapse")
    hand_off(prefill, decode)


def test_a_decode_that_cannot_map_prefills_pool_uses_tcp_and_says_why(fleet):
    shape = {"heads": 0, "layers": 1, "dim": 512, "page_size": 1024, "pages": 2, "aux_bytes": 8}
    decode = fleet.start("decode", "d0", grid(**shape), fleet.remote())
    decode.limit("RLIMIT_AS", psutil.Process(decode.child.pid).memory_info().vms + 2 * GIB)
    pool = kvbus.KVPool.allocate(LAYOUT, pages=8 << 10, aux_bytes=8, huge_pages=False)  # 8 GiB
    sender = fleet.manager("prefill", "p0", pool).sender(1)
    sender.init(4, 0)
    sender.send([8000])
    decode.open(1, "p0")
    decode.init(1, 4)
    decode.reach(1, "Success")
    (link,) = decode.health()["links"]
    assert link["transport"] == "tcp"
    assert "ulimit -v" in link["passed_over"]
    assert decode.health()["counters"]["transport_fallbacks"] == 1


@pytest.mark.parametrize("checksum", [False, True])
def test_aux_of_many_megabytes_arrives_over_the_bus(fleet, checksum):
    random, options = np.random.default_rng(0), {"transports": ["tcp"], "checksum": checksum}
    source = [random.integers(0, 256, (2, 3 << 20), np.uint8) for _ in range(2)]
    target = [np.zeros_like(buffer) for buffer in source]

    def manager(role, aux):
        pool = kvbus.KVPool.wrap(LAYOUT, kv=[np.zeros((2, 1024, 1, 512), np.float16)], aux=aux)
        return fleet.manager(role, role, pool, aux_over_shm=False, **options)

    with (
        manager("prefill", source).sender(1) as sender,
        manager("decode", target).receiver("prefill", 1) as receiver,
    ):
        receiver.init([0], 4, 0)
        sender.init(4, 1)
        sender.send([0])
        assert receiver.wait(60) is sender.wait(60) is kvbus.KVPoll.Success
    assert receiver.stats.aux_path == "status"
    assert all((landed[0] == sent[1]).all() for landed, sent in zip(target, source, strict=True))


def test_a_refusal_that_is_raised_for_room_after_room_keeps_none_of_them(fleet):
    prefill = fleet.start("prefill", "p0", grid(dtype="float32"))
    decode = fleet.start("decode", "d0")
    depths = set()
    for _ in range(30):
        room = begin(prefill, decode)
        fails(room, "incompatible", ["float32"], decode, prefill)
        with pytest.raises(kvbus.TransferError) as raised:
            raise decode.rooms[room][0][1].error
        depths.add(len(traceback.extract_tb(raised.tb)))
        prefill.clear(room)
        decode.clear(room)
    assert depths == {1}

    def rooms_kept():
        gc.collect()
        ours = (x for x in gc.get_objects() if type(x) is ReceiverRoom)
        return sum(x._node is decode.managers[0]._actor.viewer for x in ours)

    until(lambda: rooms_kept() <= 1)
