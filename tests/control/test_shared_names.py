"""A result is never ok while a rank that heard the order has failed or is late."""

import signal
import subprocess
from pathlib import Path

import pytest

import kvbus
from kvbus import control
from kvbus.control.pending_command import PendingCommand
from kvbus.messages import fleet as fleet_messages
from kvbus.messages.fleet import Part
from kvbus.tools.local.nats_server import NatsServer
from tests.release import trees
from tests.support.engine_commands import handle
from tests.support.fleet import Fleet
from tests.support.host import PATIENCE_S, until


def refuse(*_):
    raise kvbus.KVBusError("the cache is busy")


@pytest.mark.parametrize("command", [control.Flush(), control.Loads()], ids=repr)
@pytest.mark.parametrize("failing", ["prefill", "decode"])
def test_a_role_that_fails_late_is_waited_for(fleet, operator, monkeypatch, failing, command):
    hosts = {role: fleet.start(role, "both") for role in ("prefill", "decode")}
    handle(hosts[failing], type(command), refuse)
    late = hosts[failing].managers[0]._actor.snapshot.rank.id.incarnation
    hear, send, sent = PendingCommand.hear, PendingCommand._send, []
    monkeypatch.setattr(PendingCommand, "_send", lambda *args: sent.append(1) or send(*args))
    # Until the order has been repeated, nothing at all is heard from the failing rank.
    monkeypatch.setattr(
        PendingCommand,
        "hear",
        lambda pending, part: (part.sender != late or len(sent) > 1) and hear(pending, part),
    )
    result = operator.send("both", command, PATIENCE_S)
    assert (result.ok, result.message.count(f"{failing} 'both': the cache is busy")) == (False, 1)
    assert len(result.replies) == 2


@pytest.mark.long
def test_a_frozen_role_is_named(fleet, operator):
    fleet.start("prefill", "both")
    decode = fleet.start("decode", "both", on=fleet.remote())
    assert operator.send("both", control.Flush(), PATIENCE_S).ok
    decode.signal(signal.SIGSTOP)
    result = until(lambda: (r := operator.send("both", control.Flush(), 1)).replies and r)
    decode.signal(signal.SIGCONT)
    assert (result.ok, result.silent) == (False, ("decode 'both'",))


@pytest.mark.long
@pytest.mark.parametrize("commit", trees.RELEASED)
def test_released_ranks_take_commands_and_both_roles_count(fleet, operator, commit):
    tree, script = trees.released(commit), Path(__file__).with_name("released_ranks.py")
    process = trees.python_in(tree, script, fleet.options["nats"], fleet.options["cluster"])
    with subprocess.Popen(**process, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as ranks:
        assert ranks.stdout.readline().startswith(str(tree))
        assert operator.send("both", control.Resume(), PATIENCE_S).ok
        for _ in range(20):
            result = operator.send("both", control.Flush(), PATIENCE_S)
            assert (result.ok, [reply.ok for reply in result.replies]) == (False, [True, False])


@pytest.mark.parametrize("stray", [Part(7, 0, 0, 2, b"half"), Part(7, 0, 0, 1, b"junk")], ids=repr)
def test_an_answer_that_is_cut_short_or_unreadable_counts_as_silence(fleet, site, stray):
    engine = fleet.start("prefill", "p0")
    with control.Client(**site.options) as operator:
        stray_arrives = operator._loop.call_soon_threadsafe
        hear, encoded = operator._courier._hear, fleet_messages.encode(stray)
        handle(engine, control.Flush, lambda *_: stray_arrives(hear, encoded) and None)
        result = operator.send("p0", control.Flush(), 1)
    assert not result.ok
    assert "the rank of incarnation 0000000000000007" in result.silent


@pytest.mark.parametrize("obstacle", ["a login that may not ask", "a wildcard that hears all"])
def test_commands_work_where_nats_cannot_say_who_listens(server_binary, obstacle):
    denied = '"kvbus.*.seat.>"' if "login" in obstacle else "nothing"
    config = f"""authorization {{ users: [
        {{ user: rank, password: p }},
        {{ user: operator, password: p, permissions: {{ publish: {{ deny: [{denied}] }} }} }}
    ] }}"""
    with NatsServer(server_binary, config) as server, Fleet(server.url) as fleet:
        fleet.start("prefill", "p0", nats_user="rank", nats_password="p")
        options = {"nats": server.url, "cluster": fleet.options["cluster"], "nats_password": "p"}
        with control.Client(**options, nats_user="operator") as operator:
            if "wildcard" in obstacle:
                subscribe = operator._courier._bus_client.bus.subscribe
                operator._loop.call_soon_threadsafe(subscribe, "kvbus.>", len)
            for _ in range(2):
                assert operator.send("p0", control.Flush(), PATIENCE_S).ok
