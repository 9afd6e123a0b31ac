"""`python -m tests.sim --rooms N` runs seeds until N rooms are done; `--seed S` replays one."""

import argparse
import multiprocessing
import sys
import time
import traceback
from collections import Counter

from tests.sim.episode import Episode

ROOMS_PER_SEED = 320


def run(seed):
    try:
        episode = Episode(seed).run()
    except Exception:
        return seed, traceback.format_exc(), 0, Counter()
    return seed, None, len(episode.jobs), episode.outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rooms", type=int, default=ROOMS_PER_SEED)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed - (-arguments.rooms // ROOMS_PER_SEED))
    started, rooms, outcomes, failed = time.monotonic(), 0, Counter(), []
    with multiprocessing.Pool() as pool:
        for seed, failure, count, ended in pool.imap(run, seeds):
            rooms, outcomes = rooms + count, outcomes + ended
            if failure:
                failed.append(seed)
                print(f"seed {seed}: {failure}", flush=True)
    print(f"{rooms:,} rooms in {len(seeds)} seeds and {time.monotonic() - started:.0f} s")
    print(dict(outcomes.most_common()))
    sys.exit(f"failed seeds: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
