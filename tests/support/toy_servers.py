"""Servers with a real agent and no engine, on an event loop of their own."""

import asyncio
import contextlib
import threading

from kvbus import control
from tests.support.host import PATIENCE_S


class ToyServer(control.Server):
    """Its engine's work is a line in `calls`, or the error that `errors` has for that line."""

    def __init__(self, managers=(), **info):
        defaults = {"engine": "toy", "url": "http://127.0.0.1:1", "models": ("toy",)}
        instances = tuple({manager.name for manager in managers})
        self.info = control.ServerInfo(**defaults | info, instances=instances)
        self.managers, self.calls, self.errors, self.running = managers, [], {}, 0

    async def work(self, what):
        if what in self.errors:
            raise self.errors[what]
        self.calls.append(what)

    def status(self):
        return control.ServerStatus(running=self.running)

    async def set_weights_version(self, version):
        for manager in self.managers:
            manager.weights_version = version

    async def loads(self, query, deadline):
        return {"queues": 7}

    async def get(self, query, deadline):
        await self.work("get")
        return {"batch": 8, "port": "the engine's"}

    async def flush(self, command, deadline):
        await self.work("flush")

    async def release_memory(self, command, deadline):
        await self.work(" ".join(("release", *command.tags)))

    async def resume_memory(self, command, deadline):
        await self.work(" ".join(("resume", *command.tags)))

    async def update_weights(self, command, update):
        if command.folder != "forgotten":
            async with update:
                await self.work(f"write {command.folder}")


class FrontEnds(contextlib.ExitStack):
    def __init__(self, options):
        super().__init__()
        self._options = options
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever)
        thread.start()
        self.callback(self._loop.close)
        self.callback(thread.join)
        self.callback(self._loop.call_soon_threadsafe, self._loop.stop)

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE_S)

    def announce(self, server):
        server.agent = control.ServerAgent(server, **self._options)
        self.run(server.agent.start())
        self.callback(lambda: self.run(server.agent.close()))
        return server
