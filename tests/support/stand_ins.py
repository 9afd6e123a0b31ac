"""Stand-ins for the engines' servers: their HTTP, with a real agent and no model."""

import asyncio
import json
import secrets
import socket
from collections import defaultdict

from aiohttp import web

from kvbus import control
from tests.support.toy_servers import FrontEnds, ToyServer


class StandIn(ToyServer):
    """A decode's whole answer has its name, its prefill's weights version and its own.

    Attributes:
        asked: The headers and the body of each completion.
        gets: The path of each other call.
        thawed: While it is clear, no HTTP call is answered.
        flowing: While it is clear, no completion gets a further token.
        error: The message with which each completion fails.
    """

    def __init__(self, name, engine, rooms, by_address=False):
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        role = "prefill" if name.startswith("p") else "decode"
        name = self.url.removeprefix("http://") if by_address else name
        super().__init__(role=role, name=name, engine=engine, url=self.url, bootstrap_port=8998)
        self.asked, self.gets, self.error, self.gives_tickets = [], [], None, True
        self.stalled_s = 0.0
        self.thawed, self.flowing = asyncio.Event(), asyncio.Event()
        self.thawed.set()
        self.flowing.set()
        self._rooms = rooms

    def status(self):
        return control.ServerStatus(stalled_s=self.stalled_s)

    async def listen(self):
        app = web.Application(client_max_size=1 << 25)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_route("*", "/{path:.*}", self._get)
        await (runner := web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0)).setup()
        await web.SockSite(runner, self._socket).start()
        return runner

    async def _get(self, request):
        self.gets.append(f"{request.method} {request.path}")
        await self.thawed.wait()
        if self.agent.refusal and request.headers.get("X-KVBus-Probe"):
            return _error(503, self.agent.refusal, "unavailable")
        models = [{"id": "toy", "owned_by": self.info.engine, "root": "org/toy"}]
        return web.json_response({"data": models, "disaggregation_bootstrap_port": 8998})

    async def _complete(self, request):
        data = await request.read()
        body = json.loads(data) if len(data) < 1 << 20 else {"kv_transfer_params": {}}
        self.asked.append((request.headers, body))
        await self.thawed.wait()
        try:
            async with self.agent.admit():
                await asyncio.sleep(0.002)
                if self.error:
                    return _error(500, self.error, 500)
                if self.info.role == "prefill":
                    await self.flowing.wait()
                    return web.json_response(self._prefill(body))
                return await self._decode(request, body)
        except control.Unavailable as error:
            return _error(503, str(error), "unavailable")

    def _prefill(self, body):
        room = body.get("bootstrap_room") or secrets.randbits(60)
        self._rooms[room].set_result(self.agent.weights_version)
        ticket = {"remote_room": f"{room:016x}"}
        return {"kv_transfer_params": ticket if self.gives_tickets else None}

    async def _decode(self, request, body):
        ticket = body.get("kv_transfer_params") or {}
        room = body.get("bootstrap_room") or int(ticket.get("remote_room", "0"), 16)
        theirs = await asyncio.shield(self._rooms[room]) if room else None
        choices = [{"index": n, "text": self.info.name} for n in range(body.get("n", 1))]
        if not body.get("stream"):
            await self.flowing.wait()
            versions = [theirs, self.agent.weights_version]
            return web.json_response({"choices": choices, "versions": versions})
        await (response := web.StreamResponse()).prepare(request)
        event = f"data: {json.dumps({'choices': choices, 'pad': body.get('pad')})}\n\n".encode()
        for _ in range(body.get("max_tokens", 2)):
            await response.write(event)
            await self.flowing.wait()
        await response.write(b"data: [DONE]\n\n")
        return response


class StandIns(FrontEnds):
    def __init__(self, options):
        super().__init__(options)
        self._rooms = defaultdict(asyncio.Future)

    def __call__(self, name, engine, **options):
        server = self.announce(StandIn(name, engine, self._rooms, **options))
        runner = self.run(server.listen())
        self.callback(lambda: self.run(runner.cleanup()))
        return server

    def set(self, event):
        self._loop.call_soon_threadsafe(event.set)

    def silence(self, server):
        """As a frozen or killed process: its agent says nothing, not even that it leaves."""
        server.agent._bus_client.bus.publish = lambda *_: None


def _error(status, message, code):
    return web.json_response({"error": {"message": message, "code": code}}, status=status)
