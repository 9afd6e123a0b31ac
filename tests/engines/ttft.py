"""Time to first token through several running pairs, in one run."""

import os
import statistics
import time

from tokenizers import Tokenizer

from tests.engines import prompts
from tests.engines.servers import MODEL


def compare(pairs, sentences=(4, 32, 96), rounds=9):
    """Prints a table of medians for `pairs`, a dict of `Pair` by its backend's name.

    The backends take turns, in an order that alternates, so that a change in the machine's load
    reaches all of them. Each round has a new prompt, which no prefix cache holds.
    """
    tokenizer = Tokenizer.from_file(f"{MODEL}/tokenizer.json")
    for pair in pairs.values():
        for seed in (0, 1):
            pair.complete(prompts.story(seed), max_tokens=1)  # connects, and warms up

    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}; median (range) of {rounds}, ms")
    print(f"| Prompt tokens | {' | '.join(pairs)} |\n|{' --- |' * (len(pairs) + 1)}")
    for length in sentences:
        stories = [prompts.story(1000 * length + n, length) for n in range(rounds)]
        times = {name: [] for name in pairs}
        for turn, story in enumerate(stories):
            for name in reversed(pairs) if turn % 2 else pairs:
                times[name].append(_first_token_ms(pairs[name], story))
        tokens = statistics.median_low(len(tokenizer.encode(story)) for story in stories)
        print(f"| {tokens} | {' | '.join(map(_summary, times.values()))} |", flush=True)


def _first_token_ms(pair, prompt):
    started = time.perf_counter()
    pair.complete(prompt, max_tokens=1)
    return 1000 * (time.perf_counter() - started)


def _summary(times):
    return f"{statistics.median(times):.0f} ({min(times):.0f}-{max(times):.0f})"
