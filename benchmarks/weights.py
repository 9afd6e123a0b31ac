"""Times a fetch of 514 MiB of weights on one host, in turns with `kvbus bench`'s case A."""

from __future__ import annotations

import argparse
import math
import mmap
import time
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import cpu_seconds, markdown_table
from kvbus import weights
from kvbus.tools.bench import speed
from kvbus.tools.local import nats_binary
from kvbus.tools.local.child import Child
from kvbus.tools.local.nats_server import NatsServer


def model() -> dict[str, NDArray[np.float32]]:
    """Tensors with the shapes of SmolLM2-135M's in float32, and one more that makes 514 MiB."""
    layer = [(576,), (576, 576), (192, 576), (192, 576), (576, 576), (576,)]
    layer += [(1536, 576), (1536, 576), (576, 1536)]
    shapes = [(49152, 576), *layer * 30, (576,)]
    shapes.append(((514 << 20) // 4 - sum(map(math.prod, shapes)),))
    random = np.random.default_rng(0)
    return {f"w{number}": random.random(shape, np.float32) for number, shape in enumerate(shapes)}


class Trainer:
    """The offering process. Each fetch gets a new offer, as each step of a training run does."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options, self._tensors = options, model()

    def offer(self, name: str) -> float:
        started = time.perf_counter()
        self._offer = weights.Offer(name, self._tensors, **self._options)
        return time.perf_counter() - started

    def withdraw(self) -> None:
        self._offer.close()


def wake_free_memory(nbytes: int) -> None:
    """A hypervisor may take a guest's free pages away, and is then slow to give each one back.

    Touching and freeing some undoes that. The fetch still faults in and zeroes its own memory.
    """
    np.empty(nbytes, np.uint8)[:: mmap.PAGESIZE] = 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run weights", description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--transport", default="shm")
    arguments = parser.parse_args()
    expected, runs = model(), []
    nbytes = sum(array.nbytes for array in expected.values())
    with NatsServer(nats_binary.find(print)) as server:
        options = {"nats": server.url, "transports": [arguments.transport]}
        with Child("trainer", "benchmarks.weights:Trainer", {"options": options}) as trainer:
            trainer.ready()

            def fetch() -> None:
                offer_s = trainer.call("offer", name := f"step-{len(runs)}")
                wake_free_memory(2 * nbytes)
                pids = [trainer.pid]
                started, cpu_s = time.perf_counter(), cpu_seconds(pids) + time.process_time()
                with weights.Source(name, **options) as source:
                    got = source.fetch()
                fetch_s = time.perf_counter() - started
                runs.append((fetch_s, cpu_seconds(pids) + time.process_time() - cpu_s, offer_s))
                trainer.call("withdraw")
                if not all(np.array_equal(got[name], expected[name]) for name in expected):
                    raise SystemExit("the weights arrived with wrong bytes")

            case, transports = speed.CASES["A"], [arguments.transport]
            [bench] = speed.measure(case, transports, arguments.repeats, options, tick=fetch)
    fetch_s, cpu_s, offer_s = map(median, zip(*runs[1:], strict=True))
    rate = nbytes / fetch_s / 1e9
    rows = [
        (f"Connect, fetch {nbytes / 2**20:.0f} MiB into new memory, close", f"{rate:.2f} GB/s"),
        ("`kvbus bench`, case A", f"{bench['gb_per_s']:.2f} GB/s"),
        ("Their ratio", f"{rate / bench['gb_per_s']:.2f}"),
        ("The fetch, and both sides' CPU time", f"{fetch_s * 1e3:.0f} ms, {cpu_s * 1e3:.0f} ms"),
        ("Opening the offer, before that", f"{offer_s * 1e3:.0f} ms"),
    ]
    print(markdown_table((f"On {arguments.transport}", "Median"), rows))


if __name__ == "__main__":
    main()
