"""A command's steps between a server's agent and its several ranks."""

import pytest

import kvbus
from kvbus import control
from kvbus.integrations.gate import Gate
from tests.support.fleet import begin, grid, hand_off, succeeds
from tests.support.host import PATIENCE_S, until
from tests.support.toy_servers import FrontEnds, ToyServer


@pytest.fixture
def front_ends(fleet):
    with FrontEnds(fleet.options) as front_ends:
        yield front_ends


@pytest.fixture
def ranks(fleet):
    ranks = fleet.start("prefill", "p0", grid(tp=2))
    for manager in ranks.managers:
        control.refuse_without_agent(manager)
    return ranks


@pytest.fixture
def server(front_ends, ranks):
    return front_ends.announce(ToyServer(ranks.managers, role="prefill", name="host:80"))


@pytest.fixture
def send(operator):
    return lambda command, timeout=PATIENCE_S: operator.send("host:80", command, timeout)


def ready(ranks):
    return [manager.health().ready for manager in ranks.managers]


def versions(server):
    return {server.agent.weights_version, *(each.weights_version for each in server.managers)}


def test_ranks_refuse_what_they_could_only_half_do_without_their_agent(ranks, operator):
    for command in (control.Flush(), control.Drain()):
        assert "needs the server's agent" in operator.send("p0", command).message
    assert ready(ranks) == [True, True]


def test_the_engine_does_its_part_once_under_either_name(server, operator, send):
    assert [len(send(control.Flush()).replies), operator.send("p0", control.Flush()).ok] == [2, 1]
    assert server.calls == ["flush", "flush"]
    server.errors["flush"] = kvbus.KVBusError("requests are running")
    result = send(control.Flush())
    assert (result.ok, result.message) == (False, "prefill 'host:80': requests are running")


def test_queries_join_the_engines_values_with_the_ranks(server, send):
    first, second = send(control.Loads(("queues", "rooms"))).replies
    assert (first.value["queues"], first.value.keys() - second.value.keys()) == (7, {"queues"})
    assert send(control.Get(("batch", "port"))).replies[0].value == {"batch": 8, "port": 0}
    assert "no section 'ques'; did you mean 'queues'" in send(control.Loads(("ques",))).message
    server.errors["get"] = kvbus.KVBusError("the scheduler is stuck")
    assert (send(control.Get()).ok, send(control.Get(("port",))).ok) == (False, True)


def test_a_drain_waits_for_requests_before_it_refuses_rooms(fleet, server, ranks, operator, send):
    decode, server.running = fleet.start("decode", "d0"), 1
    late = until(lambda: (result := send(control.Drain(), 0.5)).replies and result)
    assert (late.ok, "1 requests are still running" in late.message) == (False, True)
    assert "drained" in server.agent.refusal
    succeeds(ranks, decode, begin(ranks, decode))
    server.running = 0
    assert (send(control.Drain()).ok, ready(ranks)) == (True, [False, False])
    assert (send(control.Resume()).ok, server.agent.refusal) == (True, None)
    hand_off(ranks, decode)


def test_memory_goes_and_comes_by_tags_and_a_refused_release_is_undone(server, ranks, send):
    server.errors["release"] = kvbus.UsageError("it has no memory saver")
    assert "no memory saver" in send(control.ReleaseMemory()).message
    assert (server.agent.refusal, ready(ranks)) == (None, [True, True])

    server.errors.clear()
    assert (send(control.ReleaseMemory()).ok, ready(ranks)) == (True, [False, False])
    for command in (control.UpdateWeights("a"), control.CheckWeights(), control.GetWeight("a")):
        assert "its weights are released" in send(command).message
    assert send(control.ResumeMemory(("weights",))).ok
    assert send(control.UpdateWeights("a")).ok
    assert "released" in server.agent.refusal
    assert send(control.ResumeMemory()).ok
    assert (server.agent.refusal, ready(ranks)) == (None, [True, True])
    assert server.calls == ["release", "resume weights", "write a", "resume cuda_graph kv_cache"]


@pytest.mark.long
def test_a_rollout_takes_in_a_server_without_its_pool_and_ranks_without_an_agent(
    fleet, server, operator, send
):
    [plain] = fleet.start("decode", "d0").managers
    plain.on_command(
        control.UpdateWeights, lambda command, _: setattr(plain, "weights_version", command.version)
    )
    assert send(control.ReleaseMemory(("kv_cache",))).ok
    result = operator.send_all(control.UpdateWeights("a"), PATIENCE_S)
    assert (result.ok, versions(server), plain.weights_version) == (True, {"1"}, "1")
    assert ("released" in server.agent.refusal, plain.health().ready) == (True, True)


@pytest.mark.long
def test_a_rollout_never_resumes_damaged_weights_and_the_next_one_mends_them(server, operator):
    server.errors["write a"] = RuntimeError("out of memory")
    result = operator.send_all(control.UpdateWeights("a"), PATIENCE_S)
    assert result.message.endswith("stopped at prefill 'host:80', which could not be resumed")
    assert (versions(server), "damaged" in server.agent.refusal) == ({None}, True)
    assert operator.send_all(control.UpdateWeights("b"), PATIENCE_S).ok
    assert (versions(server), server.agent.refusal) == ({"1"}, None)


def test_only_a_whole_update_sets_the_version(server, front_ends, send):
    server.errors["write refused"] = kvbus.UsageError("a wrong shape")
    server.errors["write broken"] = RuntimeError("out of memory")
    for folder, words in [("forgotten", "did not carry the update out"), ("refused", "shape")]:
        assert words in send(control.UpdateWeights(folder)).message
        assert (versions(server), server.agent.refusal) == ({None}, None)
    assert not send(control.UpdateWeights("broken")).ok
    assert "but may have damaged weights" in send(control.Resume()).message
    assert (versions(server), "damaged" in server.agent.refusal) == ({None}, True)
    assert (send(control.Set(weights_version="half")).ok, server.agent.refusal) == (True, None)
    assert not send(control.UpdateWeights("broken")).ok
    assert send(control.UpdateWeights("good", version="v7")).ok
    assert (versions(server), server.agent.refusal) == ({"v7"}, None)

    async def through_the_engines_own_api():
        async with server.agent.updating_weights():
            assert "updating" in server.agent.refusal

    front_ends.run(through_the_engines_own_api())
    assert versions(server) == {"v8"}


def test_the_gate_refuses_only_generation_and_health_while_drained(server, front_ends, send):
    async def app(scope, receive, answer):
        await answer({"status": 200})

    async def status(method, path, *headers):
        sent = []

        async def answer(message):
            sent.append(message)

        gate = Gate(app, lambda: server.agent, ["/generate"])
        await gate(
            {"type": "http", "method": method, "path": path, "headers": headers}, None, answer
        )
        return sent[0]["status"]

    requests = [("POST", "/generate"), ("GET", "/health"), ("POST", "/tokenize")]
    requests += [("GET", "/v1/models", (b"x-kvbus-probe", b"1"))]
    assert [front_ends.run(status(*each)) for each in requests] == [200, 200, 200, 200]
    assert send(control.Drain()).ok
    assert [front_ends.run(status(*each)) for each in requests] == [503, 503, 200, 503]
