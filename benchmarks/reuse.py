"""Times a migration's pause and a later turn on the workers, each in turns with computing again.

All times are a streaming client's, through the gateway. A pause is its longest wait for a token.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import random
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

from benchmarks import markdown_table
from kvbus import control
from kvbus.services.serving.settings import MODEL
from kvbus.tools.local import nats_binary
from kvbus.tools.local.nats_server import NatsServer
from tests.support.host import until
from tests.support.served import Site

_ANSWER_TOKENS = 24
_DISTURBED_AFTER = 8


class Answer(NamedTuple):
    """A stream's text, and the wait for each of its events."""

    text: str
    waits: list[float]


def ask(site: Site, model: str, prompt: Any, disturb: Callable[[], object] = bool) -> Answer:
    body = {"model": model, "prompt": prompt, "max_tokens": _ANSWER_TOKENS, "stream": True}
    data = json.dumps(body | {"temperature": 0, "ignore_eos": True}).encode()
    times, text = [time.perf_counter()], ""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{site.gateway.url}/v1/completions", data) as response:
        for line in response:
            if line.startswith(b"data: {"):
                times.append(time.perf_counter())
                text += json.loads(line.removeprefix(b"data:"))["choices"][0]["text"]
                if len(times) == _DISTURBED_AFTER:
                    disturb()
    return Answer(text, [after - before for before, after in itertools.pairwise(times)])


def one_round(site: Site, model: str, prompt: list[int]) -> dict[str, float]:
    def flush(*names: str) -> None:
        for name in names:
            site.send(name, control.Flush())

    def resume(name: str) -> None:
        site.send(name, control.Resume())
        ready = {"role": "decode", "server": name}
        until(lambda: site.gateway.scrape()("kvbus_gateway_server_ready", **ready))

    site.send("d1", control.Drain())
    flush("p0", "d0", "d1")
    first = ask(site, model, prompt)
    flush("p0")
    later = ask(site, model, [*prompt, *prompt[:32]])
    resume("d1")
    moved = ask(site, model, prompt, lambda: site.control.submit("d0", control.Drain(migrate=True)))
    resume("d0")
    arrived = site.load("d1", "reuse")["migration received"]
    if moved.text != first.text or arrived["tokens"] < arrived["success"] * len(prompt):
        raise SystemExit("the request did not move whole, or its text changed")
    return {
        "Computing the prompt: its first token": first.waits[0],
        "A migration: the pause": max(moved.waits[1:]),
        "A later turn with 32 new tokens: its first token": later.waits[0],
        "Any other token": median(first.waits[1:]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run reuse", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    seconds: defaultdict[str, list[float]] = defaultdict(list)
    with NatsServer(nats_binary.find(print)) as nats, Site(nats.url) as site:
        site.env["OMP_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))
        site.start("p0", "d0", "d1", model=arguments.model, pool_tokens=arguments.tokens + 512)
        for seed in range(arguments.repeats):
            prompt = random.Random(seed).choices(range(100, 250), k=arguments.tokens)
            for name, value in one_round(site, arguments.model, prompt).items():
                seconds[name].append(value)
    whole = median(next(iter(seconds.values())))
    rows = [
        (
            name,
            f"{median(each) * 1e3:,.0f} ms",
            f"{max(each) * 1e3:,.0f} ms",
            f"{median(each) / whole:.3f}",
        )
        for name, each in seconds.items()
    ]
    print(
        markdown_table(
            (f"At {arguments.tokens:,} tokens", "Median", "Worst", "Of the prompt"), rows
        )
    )


if __name__ == "__main__":
    main()
