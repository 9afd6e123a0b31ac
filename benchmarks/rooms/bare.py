"""nats-py by itself, which is the floor for anything that speaks through it."""

from __future__ import annotations

import asyncio
import time

import nats
from nats.aio.msg import Msg

_PAYLOAD = bytes(128)
_SUBJECT = "bench.echo"


class Bare:
    def __init__(self, url: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._client = self._loop.run_until_complete(nats.connect(url))

    def echo(self) -> None:
        """Never returns."""

        async def answer(message: Msg) -> None:
            await message.respond(message.data)

        self._loop.run_until_complete(self._client.subscribe(_SUBJECT, cb=answer))
        self._loop.run_forever()

    def round_trip(self, pause_s: float) -> float:
        async def timed() -> float:
            await asyncio.sleep(pause_s)
            started = time.perf_counter()
            await self._client.request(_SUBJECT, _PAYLOAD, 60)
            return time.perf_counter() - started

        return self._loop.run_until_complete(timed())

    def rate(self, count: int, in_flight: int) -> float:
        async def user() -> None:
            for _ in range(count // in_flight):
                await self._client.request(_SUBJECT, _PAYLOAD, 60)

        async def timed() -> float:
            started = time.perf_counter()
            await asyncio.gather(*(user() for _ in range(in_flight)))
            return count // in_flight * in_flight / (time.perf_counter() - started)

        return self._loop.run_until_complete(timed())

    def close(self) -> None:
        pass
