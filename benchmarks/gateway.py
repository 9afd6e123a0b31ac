"""Times the first token of many streams through the gateway, in turns with a client that has none.

The servers are stand-ins that compute nothing, so all that differs is the gateway's own work.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import random
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from statistics import median, quantiles
from typing import Any

import aiohttp
from aiohttp import web

from benchmarks import cpu_seconds, markdown_table
from kvbus.services.serving.ports import reserve
from kvbus.tools.local.child import Child

PROMPT_BYTES = 4096
_EVENT = {
    "id": f"cmpl-{'0' * 32}",
    "object": "text_completion",
    "created": 0,
    "model": "toy",
    "choices": [{"index": 0, "text": " word", "logprobs": None, "finish_reason": None}],
}


class Servers:
    """One port that answers as vLLM's prefill and as its decode."""

    def __init__(self, port: int, token_s: float) -> None:
        self._token_s = token_s
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/completions", self._complete)
        options = {"host": "127.0.0.1", "port": port, "handle_signals": False, "print": None}
        threading.Thread(target=web.run_app, args=(app,), kwargs=options, daemon=True).start()

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "toy"}]})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        if not body["stream"]:
            return web.json_response({"kv_transfer_params": {"remote_room": "0" * 16}})
        await (response := web.StreamResponse()).prepare(request)
        event = f"data: {json.dumps(_EVENT)}\n\n".encode()
        for _ in range(body["max_tokens"]):
            await response.write(event)
            await asyncio.sleep(self._token_s)
        await response.write(b"data: [DONE]\n\n")
        return response


async def first_tokens(url: str, own_proxy: bool, arguments: argparse.Namespace) -> list[float]:
    """Each stream is followed by another at once. Only those that start among all others count."""
    answer_s = arguments.tokens * arguments.token_ms / 1e3
    counted_from = time.perf_counter() + answer_s
    ends_at, waits = counted_from + arguments.seconds, []

    async def keep_streaming(session: aiohttp.ClientSession) -> None:
        await asyncio.sleep(random.uniform(0, answer_s))
        while (began := time.perf_counter()) < ends_at:
            tokens = random.randint(arguments.tokens // 2, arguments.tokens * 3 // 2)
            prompt = random.randbytes(PROMPT_BYTES // 2).hex()
            body: dict[str, Any] = {"model": "toy", "prompt": prompt, "max_tokens": tokens}
            if own_proxy:
                async with session.post(url, json=body | {"stream": False}) as prefilled:
                    body |= await prefilled.json()
            async with session.post(url, json=body | {"stream": True}) as response:
                response.raise_for_status()
                text = await response.content.readany()
                if began > counted_from:
                    waits.append(time.perf_counter() - began)
                text += await response.read()
            if text.count(b"data: ") != tokens + 1:
                raise SystemExit("a stream lost tokens")

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(keep_streaming(session) for _ in range(arguments.streams)))
    return waits


@contextlib.contextmanager
def gateway(port: int, servers: str) -> Iterator[int]:
    flags = [f"--http-port={port}", f"--prefill-urls={servers}", f"--decode-urls={servers}"]
    command = [sys.executable, "-m", "kvbus", "serve", "gateway", "--engine=vllm", *flags]
    with reserve("127.0.0.1", 0, "no NATS") as closed:
        command.append(f"--nats=nats://127.0.0.1:{closed.getsockname()[1]}")
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert process.stderr is not None
                ready = (line for line in process.stderr if "it takes requests" in line)
                next(ready), next(ready)
                threading.Thread(target=process.stderr.read, daemon=True).start()
                yield process.pid
            finally:
                process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run gateway", description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=128, help="in an answer, on average")
    parser.add_argument("--token-ms", type=float, default=25)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with reserve("127.0.0.1", 0, "a stand-in") as one, reserve("127.0.0.1", 0, "it") as other:
        ports = [each.getsockname()[1] for each in (one, other)]
        direct, through = (f"http://127.0.0.1:{port}" for port in ports)
        options = {"port": ports[0], "token_s": arguments.token_ms / 1e3}
        waits: dict[str, list[float]] = {direct: [], through: []}
        with Child("servers", "benchmarks.gateway:Servers", options) as servers:
            servers.ready()
            with gateway(ports[1], direct) as pid:
                cpu_s, busy_s = cpu_seconds([pid]), 0.0
                for url in [direct, through] * arguments.repeats:
                    began = time.perf_counter()
                    run = first_tokens(f"{url}/v1/completions", url == direct, arguments)
                    waits[url] += asyncio.run(run)
                    busy_s += (time.perf_counter() - began) * (url == through)
                share = (cpu_seconds([pid]) - cpu_s) / busy_s

    def row(name: str, *seconds: float) -> tuple[str, ...]:
        return name, *(f"{each * 1e3:.1f} ms" for each in seconds)

    plain, ours = ((median(waits[url]), quantiles(waits[url], n=100)[-1]) for url in waits)
    rows = [
        row("The client calls prefill and decode itself", *plain),
        row("Through the gateway", *ours),
        row("Added", ours[0] - plain[0], ours[1] - plain[1]),
    ]
    print(markdown_table((f"First token, at {arguments.streams} streams", "Median", "p99"), rows))
    print(f"{len(waits[through]):,} requests through the gateway, which took {share:.0%} of a core")


if __name__ == "__main__":
    main()
