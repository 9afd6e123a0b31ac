"""The gateway and its workers under hang-ups, overload, deaths and comings and goings."""

import contextlib
import json
import signal
import socket
import threading
from urllib.parse import urlsplit

import openai
import pytest

from kvbus import control
from tests.support.completions import GO, HOLD, complete
from tests.support.host import PATIENCE_S, until


@contextlib.contextmanager
def unanswered_request(site, withheld=0):
    """Leaving the block hangs up."""
    body, address = json.dumps({"model": "synthetic", "prompt": "x"}), urlsplit(site.gateway.url)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection((address.hostname, address.port), PATIENCE_S) as connection:
        connection.sendall((head + body[: len(body) - withheld]).encode())
        yield connection


def test_clients_that_stall_lose_their_connection_and_keep_nobody_out(site):
    site.start("p0", "d0", gateway={"max_requests": 1, "client_timeout": 1})
    with contextlib.ExitStack() as stack:
        halves = [stack.enter_context(unanswered_request(site, withheld=5)) for _ in range(3)]
        assert complete(site.client()) == "hello"
        assert [half.recv(12) for half in halves] == [b"HTTP/1.1 408"] * 3


def test_a_hang_up_an_abort_and_overload(site, threads):
    site.start("p0", "d0", max_requests=1)
    client = site.client()
    site.send("p0", HOLD)
    with unanswered_request(site):
        room = site.open_room("d0")
        with pytest.raises(openai.RateLimitError, match="p0 is overloaded") as overload:
            complete(client)
        assert overload.value.response.headers["Retry-After"] == "1"
    site.wait_until_idle("p0", "d0")
    for name in ("p0", "d0"):
        assert site.load(name, "traffic")["aborted"] == 1
    until(lambda: site.gateway.logged("hung up", room=str(room), status=499))

    waiting = threads.submit(complete, client)
    site.send("d0", control.Abort(site.open_room("d0"), reason="enough"))
    with pytest.raises(openai.InternalServerError, match=r"an operator aborted.*enough"):
        waiting.result()
    site.wait_until_idle("p0", "d0")
    site.send("p0", GO)

    site.send("d0", HOLD)
    with complete(client, stream=True) as stream:
        assert next(stream).choices[0].text == "h"
    site.wait_until_idle("d0")
    with complete(client, stream=True) as stream:
        next(stream)
        site.send("d0", control.Abort(all=True))
        with pytest.raises(openai.APIError, match="an operator aborted"):
            next(stream)
    site.send("d0", GO)
    assert complete(client) == "hello"
    assert site.gateway.scrape()("kvbus_gateway_retries_total") == 0


def test_the_gateways_own_limit_and_a_full_pool_give_429(site, threads):
    site.start("p0", "d0", gateway={"max_requests": 2}, pool_tokens=32)
    client = site.client()
    site.send("p0", HOLD)
    first = threads.submit(complete, client, "a")
    site.open_room("d0")
    with pytest.raises(openai.RateLimitError, match="its pool is full"):
        complete(client, "b" * 17)
    second = threads.submit(complete, client, "c")
    until(lambda: site.load("d0", "rooms")["open"] == 2)
    with pytest.raises(openai.RateLimitError, match="the gateway is at its limit of 2"):
        complete(client)
    site.send("p0", GO)
    assert (first.result(), second.result()) == ("a", "c")


@pytest.mark.long
def test_a_failed_hand_off_is_tried_on_another_pair_and_the_least_loaded_is_picked(site, threads):
    site.start("p0", "p1", "p2", "d0", gateway={"worker_timeout": 4})
    client, prefills = site.client(), {"p0", "p1", "p2"}

    site.send("p0", control.Set(failure_probability=1))
    assert [complete(client) for _ in range(4)] == ["hello"] * 4
    assert site.gateway.logged("trying another pair", code="injected")
    site.send("p0", control.Set(failure_probability=0))

    def holder():
        return until(lambda: [n for n in prefills if site.load(n, "rooms")["open"]], "a room")[0]

    for number in (signal.SIGKILL, signal.SIGSTOP):
        site.wait_until_idle(*prefills)
        for name in prefills:
            site.send(name, HOLD)
        waiting = threads.submit(complete, client)
        prefills.remove(victim := holder())
        for name in prefills:
            site.send(name, GO)
        assert [complete(client) for _ in range(4)] == ["hello"] * 4  # none goes to the busy one
        site.workers[victim].process.send_signal(number)
        assert waiting.result() == "hello"

    site.send(prefills.pop(), control.Set(failure_probability=1))
    with pytest.raises(openai.InternalServerError, match="failure_probability"):
        complete(client)
    site.wait_until_idle("d0")


@pytest.mark.long
def test_workers_join_and_leave_under_load_and_no_request_fails(site, threads):
    site.start("p0", "d0")
    client, done = site.client(), threading.Event()

    def load(number):
        while not done.is_set():
            assert complete(client, prompt := f"request {number} " * 3) == prompt

    users = [threads.submit(load, number) for number in range(3)]
    try:
        site.add("p1", "d1")
        for old, new in (("p0", "p1"), ("d0", "d1")):
            until(lambda new=new: site.load(new, "traffic")["success"], f"{new} to serve")
            site.workers[old].process.terminate()
            assert site.workers[old].process.wait(PATIENCE_S) == 0
        served = site.load("d1", "traffic")["success"]
        until(lambda: site.load("d1", "traffic")["success"] > served + 3 or users[0].done())
    finally:
        done.set()
    for user in users:
        user.result()


def test_sigterm_lets_running_requests_finish_and_takes_no_new_ones(site):
    site.start("p0", "d0")
    client, services = site.client(), [site.gateway, site.workers["d0"]]
    site.send("d0", HOLD)
    stream = complete(client, stream=True)
    text = next(stream).choices[0].text
    for service in services:
        service.process.terminate()
        until(lambda s=service: s.get("/readyz") == (503, "it is shutting down\n"))
        assert service.get("/healthz")[0] == 200
    with pytest.raises(openai.InternalServerError, match="shutting down"):
        complete(client)
    site.send("d0", GO)
    assert text + "".join(chunk.choices[0].text for chunk in stream) == "hello"
    assert [service.process.wait(PATIENCE_S) for service in services] == [0, 0]


def test_requests_that_outlast_the_grace_period_fail_with_the_reason(site, threads):
    site.start("p0", "d0", gateway={"grace_period": 0}, grace_period=0)
    site.send("p0", HOLD)
    waiting = threads.submit(complete, site.client())
    site.open_room("d0")
    site.gateway.process.terminate()
    with pytest.raises(openai.InternalServerError, match="the gateway is shutting down"):
        waiting.result()
    site.wait_until_idle("p0", "d0")

    site.gateway = site.serve("gateway").wait_until_ready()
    waiting = threads.submit(complete, site.client())
    site.open_room("d0")
    site.workers["p0"].process.terminate()
    with pytest.raises(openai.InternalServerError, match=r"p0.*(closed|shutting down)"):
        waiting.result()
    assert site.workers["p0"].process.wait(PATIENCE_S) == 0
    site.wait_until_idle("d0")
    until(lambda: "no prefill server of 'synthetic'" in site.gateway.get("/readyz")[1])
