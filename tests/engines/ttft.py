"""Time to first token through several running pairs, in one run."""

import os
import statistics
import time

from tokenizers import Tokenizer

from tests.engines import prompts
from tests.engines.servers import MODEL


def first_token(pair, prompt):
    started = time.perf_counter()
    pair.complete(prompt, max_tokens=1)
    return {"": time.perf_counter() - started}


def compare(pairs, sentences=(4, 32, 96), rounds=9, measure=first_token):
    """Prints a table of medians for `pairs`, a dict of `Pair` by its backend's name.

    The backends take turns, in an order that alternates, so that a change in the machine's load
    reaches all of them. Each round has a new prompt, which no prefix cache holds. `measure` gives
    seconds, by what to add to the backend's name in a column's heading.
    """
    tokenizer = Tokenizer.from_file(f"{MODEL}/tokenizer.json")
    for pair in pairs.values():
        for seed in (0, 1):
            parts = measure(pair, prompts.story(seed))  # connects, and warms up
    columns = [name + part for part in parts for name in pairs]

    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}; median (range) of {rounds}, ms")
    print(f"| Prompt tokens | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for length in sentences:
        stories = [prompts.story(1000 * length + n, length) for n in range(rounds)]
        times = {column: [] for column in columns}
        for turn, story in enumerate(stories):
            for name in reversed(pairs) if turn % 2 else pairs:
                for part, seconds in measure(pairs[name], story).items():
                    times[name + part].append(1000 * seconds)
        tokens = statistics.median_low(len(tokenizer.encode(story)) for story in stories)
        print(f"| {tokens} | {' | '.join(map(_summary, times.values()))} |", flush=True)
    print(f"load at the end: {os.getloadavg()[0]:.1f}")


def _summary(times):
    return f"{statistics.median(times):.0f} ({min(times):.0f}-{max(times):.0f})"
