"""The gateway when engines' servers or its own clients misbehave, on stand-ins for the servers."""

import contextlib
import http.client
import json
import resource
import socket
from urllib.parse import urlsplit

import psutil
import pytest

from kvbus import control
from kvbus.messages.addresses import hide, public_name
from tests.support.host import PATIENCE_S, until
from tests.support.served import Site, fetch
from tests.support.stand_ins import StandIns

pytestmark = pytest.mark.long

NO_BUS = "nats://127.0.0.1:1"


def ask(gateway, headers=(), **body):
    body = json.dumps({"model": "toy", "prompt": "x", **body}).encode()
    return fetch(f"{gateway.url}/v1/completions", body, headers)


@contextlib.contextmanager
def opened(gateway, **body):
    connection = http.client.HTTPConnection(urlsplit(gateway.url).netloc, timeout=PATIENCE_S)
    with contextlib.closing(connection):
        body = {"model": "toy", "prompt": "x", "stream": True, **body}
        connection.request("POST", "/v1/completions", json.dumps(body))
        yield connection


def fronting(site, servers, listed=False, **options):
    if listed:
        options |= {"engine": servers[0].info.engine, "nats": NO_BUS}
        for role in ("prefill", "decode"):
            options[f"{role}_urls"] = ",".join(s.url for s in servers if s.info.role == role)
    gateway = site.serve("gateway", **options).wait_until_ready()
    until(lambda: gateway.scrape()("kvbus_gateway_server_ready") == len(servers))
    return gateway


def holder(servers):
    return until(lambda: next((server for server in servers if server.asked), None))


@pytest.mark.parametrize(
    ("engine", "role", "listed"),
    [("vllm", "p", False), ("vllm", "d", True), ("sglang", "p", True), ("sglang", "d", False)],
)
def test_a_request_on_a_frozen_server_moves_to_another(site, start, threads, engine, role, listed):
    twins = [start(f"{role}{n}", engine) for n in range(2)]
    other = start("d0" if role == "p" else "p0", engine)
    gateway = fronting(site, [*twins, other], listed, worker_timeout=2)
    for twin in twins:
        twin.flowing.clear()
    answer = threads.submit(ask, gateway)
    twins.remove(frozen := holder(twins))
    frozen.thawed.clear()
    start.silence(frozen)
    start.set(twins[0].flowing)
    assert answer.result()[0] == 200
    assert gateway.logged("silent for 2 s", code="server_lost")
    assert [ask(gateway)[0] for _ in range(4)] == [200] * 4
    scrape = gateway.scrape()
    assert (len(frozen.asked), scrape("kvbus_gateway_retries_total")) == (1, 1)
    assert [sample.value for sample in scrape.find("kvbus_gateway_server_up")].count(0) == 1


def test_a_stream_from_a_frozen_server_ends_with_its_name_and_no_address(site, start):
    decode = start("d0", "vllm", by_address=True)
    gateway = fronting(site, [start("p0", "vllm"), decode], worker_timeout=1)
    decode.flowing.clear()
    with opened(gateway) as connection:
        response = connection.getresponse()
        assert response.readline().startswith(b"data: ")
        decode.thawed.clear()
        start.silence(decode)
        error = json.loads(response.read().split(b"data: ")[-1])["error"]
    assert error["message"].startswith(f"the gateway lost decode '{public_name(decode.info.name)}'")
    assert until(lambda: gateway.logged(decode.info.name, status=503))


def test_a_stalled_engine_is_left_only_if_there_is_another(site, start, threads):
    stalled = start("p0", "vllm")
    gateway = fronting(site, [stalled, start("d0", "vllm")], worker_timeout=2)
    stalled.flowing.clear()
    answer = threads.submit(ask, gateway)
    holder([stalled]).stalled_s = 60.0
    until(lambda: gateway.scrape()("kvbus_gateway_server_oldest_request_age_seconds") > 1)
    start("p1", "vllm")
    assert answer.result()[0] == 200
    assert gateway.logged("its engine does not answer", code="stalled")
    assert ({ask(gateway)[0] for _ in range(50)}, len(stalled.asked)) == ({200}, 1)


def test_a_long_step_moves_a_request_only_once_and_an_endless_one_ends_it(site, start, threads):
    prefills = [start(name, "vllm") for name in ("p0", "p1")]
    gateway = fronting(site, [*prefills, start("d0", "vllm")], worker_timeout=2)
    for prefill in prefills:
        prefill.flowing.clear()
    answer = threads.submit(ask, gateway)
    prefills.remove(first := holder(prefills))
    first.stalled_s = 60.0
    holder(prefills).stalled_s, first.stalled_s = 60.0, 0.0
    labels = {"server": prefills[0].info.name}
    until(lambda: gateway.scrape()("kvbus_gateway_server_silence_seconds", **labels) > 2)
    assert len(first.asked) == 1
    start.set(first.flowing)
    prefills[0].stalled_s = 600.0
    assert answer.result()[0] == 200


def test_a_server_that_announces_but_does_not_answer_is_left(site, start, threads):
    deaf = start("p0", "vllm")
    gateway = fronting(site, [deaf, start("d0", "vllm")], worker_timeout=2)
    until(lambda: deaf.gets)
    deaf.thawed.clear()
    answer = threads.submit(ask, gateway)
    holder([deaf])
    start("p1", "vllm")
    assert answer.result()[0] == 200


def test_odd_requests_cost_no_server_its_place_and_get_short_errors(site, start):
    prefill, decode = servers = [start(name, "sglang") for name in ("p0", "d0")]
    gateway = fronting(site, servers)
    assert fetch(f"{gateway.url}/tokenize", b'{"prompt": "x", "stream": true}')[0] == 200
    assert ask(gateway, n=2, seed=10**100)[0] == 400
    assert ask(gateway, prompt=["a", "b"], n=2, rid="mine")[0] == 200
    assert len({body["rid"] for _, body in prefill.asked}) == 4
    assert not gateway.logged("trying another")
    decode.error = "[" + ":" * 1_000_000
    assert len(ask(gateway)[1]) < 3000


def test_without_nats_readiness_says_so_and_running_requests_go_on(own_nats, threads):
    with Site(own_nats.url) as site, StandIns(site.options) as start:
        decode = start("d0", "vllm")
        gateway = fronting(site, [start("p0", "vllm"), decode], worker_timeout=2)
        decode.flowing.clear()
        answer = threads.submit(ask, gateway)
        holder([decode])
        own_nats.stop()
        until(lambda: "NATS is unreachable" in gateway.get("/health")[1])
        until(lambda: gateway.scrape()("kvbus_gateway_oldest_request_age_seconds") > 5)
        start.set(decode.flowing)
        assert answer.result()[0] == 200


@pytest.mark.parametrize("listed", [False, True])
def test_a_drained_server_gets_no_requests_and_few_probes(site, start, listed):
    drained, *_ = servers = [start(name, "vllm") for name in ("p0", "p1", "d0")]
    gateway = fronting(site, servers, listed, worker_timeout=60)
    site.send("p0", control.Drain())
    assert {ask(gateway)[0] for _ in range(40)} == {200}
    assert len(drained.asked) <= 1  # which is how a gateway with no bus finds out
    assert gateway.scrape()("kvbus_gateway_retries_total") == 0
    site.send("p0", control.Resume())
    until(lambda: gateway.scrape()("kvbus_gateway_server_ready") == 3)
    assert servers[1].gets == ["GET /v1/models"]
    assert json.loads(gateway.get("/v1/models")[1])["data"][0]["root"] == "org/toy"


def test_an_error_names_the_server_at_fault_and_no_address(site, start):
    prefill, decode = (start(name, "sglang", by_address=True) for name in ("p0", "d0"))
    gateway = fronting(site, [prefill, decode], retries=0)
    decode.error = (
        f"prefill '{prefill.info.name}' broke its link to 10.1.2.3:7100, see {decode.url}"
    )
    status, text = ask(gateway)
    names = [public_name(server.info.name) for server in (decode, prefill)]
    told = "decode '{}': prefill '{}' broke its link to [address], see [address]".format(*names)
    assert (status, json.loads(text)["error"]["message"]) == (500, told)
    failed = gateway.scrape().find("kvbus_gateway_server_attempts_total", outcome="failed")
    assert {sample.labels["role"]: sample.value for sample in failed} == {"prefill": 1, "decode": 0}


@pytest.mark.parametrize(
    "address",
    [
        "[::1]:80",
        "[fe80::1]",
        "fd00:1::5",
        "a-b.svc:8000",
        "10.0.0.5",
        "nats://u:p@x",
        "h:/run/v.sock",
    ],
)
def test_each_form_of_address_is_hidden(address):
    assert (
        hide(f"room 7: lost '{address}' after 2.5 s", ()) == "room 7: lost '[address]' after 2.5 s"
    )


def test_a_missing_hand_off_is_served_logged_and_counted(site, start):
    (prefill := start("p0", "vllm")).gives_tickets = False
    gateway = fronting(site, [prefill, start("d0", "vllm")])
    assert ask(gateway)[0] == 200
    assert gateway.logged("prefill 'p0' kept no KV", level="warning")
    labels = {"server": "p0", "outcome": "no_hand_off"}
    until(lambda: gateway.scrape()("kvbus_gateway_server_attempts_total", **labels) == 1)


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_each_room_has_one_sequence_and_the_requests_context(site, start, engine):
    prefill, decode = servers = [start(name, engine) for name in ("p0", "d0")]
    gateway = fronting(site, servers)
    context = {"X-Request-Id": "mine", "traceparent": "00-1", "X-Override-Bootstrap-Room": "1"}
    status, text = ask(gateway, context, prompt=["a", "b"], n=3, seed=5)
    assert (status, [choice["index"] for choice in json.loads(text)["choices"]]) == (
        200,
        [*range(6)],
    )
    seeds = [5, 6, 7] if engine == "sglang" else [5]
    rooms = sorted((body["prompt"], body.get("n", 1), body["seed"]) for _, body in prefill.asked)
    assert rooms == [(prompt, 1, seed) for prompt in "ab" for seed in seeds]
    for headers, _ in prefill.asked + decode.asked:
        assert [headers.get(name) for name in context] == ["mine", "00-1", None]


def test_each_prompt_that_is_given_as_embeddings_has_its_own_room(site, start):
    prefill, _ = servers = [start(name, "vllm") for name in ("p0", "d0")]
    assert ask(fronting(site, servers), prompt_embeds=["AA==", "BB=="])[0] == 200
    given = {(body["prompt_embeds"], body["prompt"]) for _, body in prefill.asked}
    assert given == {("AA==", None), ("BB==", None), (None, "x")}


def test_a_ticket_that_no_decode_took_is_given_back(site, start):
    prefill, decode = servers = [start(name, "vllm") for name in ("p0", "d0")]
    gateway = fronting(site, servers, retries=0)
    assert ask(gateway)[0] == 200
    decode.error = "it broke"
    assert ask(gateway)[0] == 500
    room = decode.asked[-1][1]["kv_transfer_params"]["remote_room"]
    until(lambda: prefill.gets == ["GET /v1/models", f"DELETE /v1/kvbus/rooms/{room}"])


def test_a_client_that_stops_reading_is_hung_up_on(site, start):
    gateway = fronting(site, [start("p0", "vllm"), start("d0", "vllm")], client_timeout=0.5)
    with opened(gateway, pad="x" * 100_000, max_tokens=1000):
        until(lambda: gateway.logged("hung up", status=499))


def test_large_bodies_take_memory_in_proportion_and_up_to_a_limit(site, start, threads):
    prefill = start("p0", "vllm")
    gateway = fronting(site, [prefill, start("d0", "vllm")], body_memory="64MiB")
    process = psutil.Process(gateway.process.pid)
    before = process.memory_info().rss
    prefill.flowing.clear()
    body = b'{"model": "toy", "prompt": [[' + b"[]," * 5_000_000 + b"[]]]}"
    answers = [threads.submit(fetch, f"{gateway.url}/v1/completions", body) for _ in range(4)]
    until(lambda: len(prefill.asked) == 4)
    status, text = fetch(f"{gateway.url}/v1/completions", body)
    assert (status, "body_memory" in text) == (429, True)
    answers.append(threads.submit(ask, gateway))
    until(lambda: len(prefill.asked) == 5)
    start.set(prefill.flowing)
    assert [answer.result()[0] for answer in answers] == [200] * 5
    with open(f"/proc/{process.pid}/status") as facts:
        peak = next(int(line.split()[1]) << 10 for line in facts if line.startswith("VmHWM"))
    assert peak - before < 6 * 4 * len(body)  # as Python's objects, they would take 25 times


def test_out_of_descriptors_it_answers_429_and_blames_no_server(site, start):
    decode = start("d0", "vllm")
    gateway = fronting(site, [start("p0", "vllm"), decode])
    resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE, (64, 64))
    decode.flowing.clear()
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(opened(gateway)) for _ in range(50)]
        responses = [connection.getresponse() for connection in connections]
        assert {response.status for response in responses} == {200, 429}
        start.set(decode.flowing)
        assert all(r.read().endswith(b"[DONE]\n\n") for r in responses if r.status == 200)
        for connection in (each for each in connections if each.sock):
            connection.sock.shutdown(socket.SHUT_RDWR)
    assert not gateway.logged("lost")
    until(lambda: ask(gateway)[0] == 200)
