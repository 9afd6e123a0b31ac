"""tests/engines/isolated vllm-0.36.0 python -m tests.engines.vllm.pause [TOKENS] [ROUNDS]

How long a stream pauses when its request of 4,096 tokens moves, against computing them again.
Each round has a new prompt, and both are measured on it. The new decode has none of it cached.
"""

import itertools
import os
import random
import statistics
import sys

from kvbus import control
from kvbus.tools.local.nats_server import NatsServer
from tests.engines.servers import NATS_SERVER, wait_until
from tests.engines.vllm.reusing import Answer, both, computed, fleet_of

ANSWERED = 8  # about so many of the tokens are the answer's
GREEDY = {"temperature": 0, "ignore_eos": True, "stream": True, "return_token_ids": True}


def measure(fleet, old, new, tokens):
    """Seconds: the longest gap of a stream that moves, its usual gap, and the recomputing."""
    fleet.serve([old], [old])
    prompt = random.choices(range(100, 40_000), k=tokens - ANSWERED)
    moved = fleet.ask("/v1/completions", {**GREEDY, "prompt": prompt, "max_tokens": 40})
    wait_until(lambda: moved.events, "the first token", timeout=600, every=0.01)
    moves, before = fleet.reuses("migration"), computed(new)
    fleet.ok(new, control.Resume())
    wait_until(lambda: len(moved.events) >= ANSWERED, "more tokens", every=0.01)
    fleet.ok(old, control.Drain(migrate=True))
    gaps = [later - earlier for earlier, later in itertools.pairwise(moved.whole().times)]
    assert (fleet.reuses("migration"), computed(new)) == (moves + 1, before + 1)

    said = moved.content["token_ids"]
    body = {**GREEDY, "prompt": prompt + said[:ANSWERED], "max_tokens": 1, "cache_salt": "again"}
    again = Answer(new, "/v1/completions", body).whole()
    fleet.ok(new, control.Drain())
    return max(gaps), statistics.median(gaps), again.times[0] - again.sent_at


def main(tokens=4096, rounds=3):
    sizes = ("--max-model-len", tokens + 256, "--max-num-batched-tokens", 2048)
    flags = (*sizes, "--kv-cache-memory-bytes", 512 << 20)
    with NatsServer(NATS_SERVER) as nats:
        old, new = both("pause-old", nats, *flags), both("pause-new", nats, *flags, serves="decode")
        with fleet_of(nats, old, new) as fleet:
            fleet.serve([old], [new])
            fleet.ok(new, control.Drain())
            measure(fleet, old, new, 64)  # pairs the two, and warms them up
            print(f"{tokens} tokens, {os.cpu_count()} cores; times in ms")
            print("| Pause | Usual gap | Recomputing | Ratio | Load |\n|" + " --- |" * 5)
            for _ in range(rounds):
                pause, gap, again = measure(fleet, old, new, tokens)
                times = " | ".join(f"{1000 * each:,.0f}" for each in (pause, gap, again))
                print(f"| {times} | 1/{again / pause:.0f} | {os.getloadavg()[0]:.1f} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
