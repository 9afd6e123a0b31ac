import asyncio
from types import SimpleNamespace

import pytest

from kvbus.services.gateway.attempt import Attempt
from kvbus.services.gateway.members import Member
from kvbus.services.serving.jobs import Refusal


def test_a_loss_does_not_cut_a_write_that_a_resumed_answer_would_follow():
    written, decode = [], Member("decode", "d0", "http://127.0.0.1:1")

    async def slow_client(events):
        attempt.give_up(decode.lost("it was killed"))
        for _ in range(10):
            await asyncio.sleep(0)
        written.append(events)

    async def relay():
        for token in (b"a", b"b"):
            await attempt.output.stream(token)
        await asyncio.Future()

    async def main():
        nonlocal attempt
        output = SimpleNamespace(stream=slow_client, started=True, finished=False)
        tries = SimpleNamespace(call=None, search=None, output=output, progress=[])
        await (attempt := Attempt(tries, None, is_first=True)).run(relay())

    attempt = None
    with pytest.raises(Refusal, match="it was killed"):
        asyncio.run(main())
    assert written == [b"a", b"b"]
