"""Closing, SIGTERM, and exiting without either."""

import signal
import subprocess
import sys
import textwrap
import threading

import pytest

from kvbus import KVPoll
from tests.support.fleet import fails, succeeds
from tests.support.host import until


def two_rooms_begun(prefill, decode):
    for room in (1, 2):
        prefill.open(room)
        decode.open(room, "p0")
        decode.init(room, 40, 0, 0 if room == 2 else None)


def test_close_waits_for_a_room_whose_receiver_comes_late(fleet):
    prefill, decode = fleet.pair()
    prefill.open(1)
    prefill.send(1, 20)
    closing = threading.Thread(target=prefill.managers[0].close, args=[60])
    closing.start()
    until(lambda: not prefill.health().ready)
    decode.open(1, "p0")
    decode.init(1, 20)
    succeeds(prefill, decode, 1)
    closing.join()


@pytest.mark.parametrize("closer", ["prefill", "decode"])
def test_close_fails_what_is_left_on_both_sides(fleet, transport, closer):
    prefill, decode = fleet.pair(transports=[transport])
    two_rooms_begun(prefill, decode)
    prefill.send(1, 40, 2, 1)
    prefill.reach(1, "Transferring")
    prefill.reach(2, "WaitingForInput")
    host = prefill if closer == "prefill" else decode
    assert host.managers[0].close(0.2) == []
    for room in (1, 2):
        assert host.outcomes(room)[0]["state"] == "Failed"
        fails(room, "closed", [closer], prefill, decode)
    with pytest.raises(ValueError, match="is closed"):
        host.open(3, "p0" if host is decode else None)
    assert host.managers[0].close() == []


def test_sigterm_drains_then_fails_the_rest_and_ends_the_process(fleet):
    prefill = fleet.start("prefill", "p0")
    decode = fleet.start("decode", "d0", on=fleet.remote(), drain_on_sigterm=True, drain_timeout=4)
    two_rooms_begun(prefill, decode)
    for room in (1, 2):
        prefill.reach(room, "WaitingForInput")
    decode.signal(signal.SIGTERM)
    until(lambda: "shutting down" in (decode.health()["reason"] or ""))
    prefill.send(1, 40)
    assert prefill.rooms[1][0][1].wait(60) is KVPoll.Success
    fails(2, "closed", ["decode 'd0' was closed"], prefill)
    assert decode.child.wait(60) == -signal.SIGTERM


SCRIPT = """
import os, signal, sys, kvbus
layout = kvbus.KVLayout.attention(layers=8, kv_heads=8, head_dim=128, dtype="float16", page_size=16)
options = dict(nats=sys.argv[1], cluster=sys.argv[2], transports=sys.argv[3])
p = kvbus.KVManager("prefill", "p0", kvbus.KVPool.allocate(layout, pages=64), **options)
d = kvbus.KVManager("decode", "d0", kvbus.KVPool.allocate(layout, pages=64), **options)
handles = [d.receiver("nobody", 99), p.sender(99)]
for room in range(8):
    handles += [p.sender(room), d.receiver("p0", room)]
    handles[-1].init(range(64))
    handles[-2].init(1024)
    handles[-2].send(range(64))
handles[2].wait(60)
"""

ENDINGS = {
    "falls off the end": ("", 0),
    "calls exit": ("sys.exit(3)", 3),
    "has forked": ("pid = os.fork()\nif pid: os.waitpid(pid, 0); assert p.health().ready", 0),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_interpreter_exits_quietly_with_managers_open_and_bytes_moving(fleet, transport, ending):
    last_lines, status = ENDINGS[ending]
    arguments = [fleet.options["nats"], fleet.options["cluster"], transport]
    command = [sys.executable, "-Wignore", "-c", SCRIPT + textwrap.dedent(last_lines), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (status, "")


def test_a_programs_own_sigterm_handler_is_left_alone(fleet):
    def handler(*_):
        pass

    previous = signal.signal(signal.SIGTERM, handler)
    try:
        fleet.start("prefill", "p0", drain_on_sigterm=True)
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, previous)
