"""The gateway's choice among engines' servers, on stand-ins with real agents.

tests/engines has it in front of the real engines, but with too few servers for a rollout.
"""

import asyncio
import json
import secrets
import socket
import threading
from collections import defaultdict

import pytest
from aiohttp import web

from kvbus import control
from tests.support.host import PATIENCE_S, until
from tests.support.served import fetch
from tests.support.toy_servers import FrontEnds, ToyServer

pytestmark = pytest.mark.long


class StandIn(ToyServer):
    """Takes its engine's requests. A decode answers with its prefill's version and its own."""

    def __init__(self, name, engine, rooms):
        self._socket = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        role = "prefill" if name.startswith("p") else "decode"
        super().__init__(role=role, name=name, engine=engine, url=url, bootstrap_port=8998)
        self._rooms = rooms

    async def listen(self):
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/server_info", self._server_info)
        app.router.add_post("/v1/completions", self._complete)
        await (runner := web.AppRunner(app, handler_cancellation=True)).setup()
        await web.SockSite(runner, self._socket).start()
        return runner

    async def _models(self, request):
        return web.json_response({"data": [{"id": "toy", "owned_by": self.info.engine}]})

    async def _server_info(self, request):
        return web.json_response({"disaggregation_bootstrap_port": self.info.bootstrap_port})

    async def _complete(self, request):
        body = await request.json()
        try:
            async with self.agent.admit():
                await asyncio.sleep(0.01)
                return web.json_response(await self._generate(body))
        except control.Unavailable as error:
            refusal = {"error": {"message": str(error), "code": "unavailable"}}
            return web.json_response(refusal, status=503)

    async def _generate(self, body):
        if self.info.engine == "sglang":
            room = body["bootstrap_room"]
        else:
            room = int(body["kv_transfer_params"].get("remote_room", secrets.token_hex(7)), 16)
        if self.info.role == "prefill":
            self._rooms[room].set_result(self.agent.weights_version)
            return {"kv_transfer_params": {"remote_room": f"{room:016x}"}}
        return {"versions": [await asyncio.shield(self._rooms[room]), self.agent.weights_version]}


@pytest.fixture
def start(fleet):
    rooms = defaultdict(asyncio.Future)
    with FrontEnds(fleet.options) as front_ends:

        def start(name, engine):
            server = front_ends.announce(StandIn(name, engine, rooms))
            runner = front_ends.run(server.listen())
            front_ends.callback(lambda: front_ends.run(runner.cleanup()))
            return server.info.url

        yield start


def complete(gateway):
    return fetch(f"{gateway.url}/v1/completions", b'{"model": "toy", "prompt": "x"}')


@pytest.mark.parametrize(
    ("prefill", "decode", "listed"),
    [("sglang", "sglang", False), ("vllm", "vllm", True), ("sglang", "vllm", True)],
)
def test_no_request_fails_or_mixes_versions_in_a_rollout(
    site, start, threads, prefill, decode, listed
):
    urls = {
        "prefill_urls": ",".join(start(name, prefill) for name in ("p0", "p1")),
        "decode_urls": ",".join(start(name, decode) for name in ("d0", "d1")),
    }
    gateway = site.serve("gateway", engine=prefill, retries=0, **urls if listed else {})
    gateway.wait_until_ready()
    done, seen = threading.Event(), set()

    def user():
        while not done.is_set():
            status, text = complete(gateway)
            seen.add(tuple(json.loads(text)["versions"]) if status == 200 else text)

    users = [threads.submit(user) for _ in range(4)]
    try:
        for version in (None, "1", "2"):
            if version:
                assert site.control.send_all(control.UpdateWeights("new"), PATIENCE_S).ok
            until(lambda version=version: (version, version) in seen)
    finally:
        done.set()
    for each in users:
        each.result()
    assert seen == {(None, None), ("1", "1"), ("2", "2")}


def test_a_vllm_prefill_is_never_paired_with_an_sglang_decode(site, start):
    start("p0", "vllm")
    start("d0", "sglang")
    gateway = site.serve("gateway", engine="vllm")
    until(lambda: "a vLLM prefill can't hand off to an SGLang decode" in complete(gateway)[1])
    start("d1", "vllm")
    assert complete(gateway.wait_until_ready())[0] == 200
