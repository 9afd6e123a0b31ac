"""Times kvbus, NIXL, Mooncake, memcpy and a plain TCP stream in turns.

With --device it times kvbus's ipc, NIXL and one contiguous copy, on that device's memory.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import subprocess
import sys
from collections.abc import Collection
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.peers import chart, report
from benchmarks.peers.race import LABELS, ON_DEVICES, ON_HOST, race
from benchmarks.peers.trials import ENGINES, TOKEN_STEP
from kvbus import KVBusError
from kvbus.layout.memory import in_host_memory
from kvbus.services import devices
from kvbus.tools.bench.speed import CASES
from kvbus.tools.local.nats_binary import find
from kvbus.tools.local.nats_server import NatsServer
from kvbus.transport import copy
from kvbus.transport.engines.nixl import NixlEngine

_PACKAGES = ("nixl", "mooncake", "torch", "triton")


def main() -> None:
    options = _options()
    engines = [ENGINES[name] for name in options.contenders if name in ENGINES]
    if any(engine.listens_everywhere for engine in engines) and not _only_loopback():
        sys.exit("NIXL and Mooncake listen on every interface: use `benchmarks/run peers`")
    source, target = options.device
    devices.check(source, target)
    if "nixl-device" in options.contenders:
        NixlEngine.load()  # one sentence now, and not one for each trial
    memory = _memory(source, target)
    setup = {**_machine(), "memory": memory, "tokens": options.tokens, "repeats": options.repeats}
    results: report.Results = {}
    with NatsServer(find(lambda news: print(news, file=sys.stderr))) as nats:
        for name in options.cases:
            case = replace(CASES[name], tokens=options.tokens)
            case = replace(case, prefill_device=source, decode_device=target)
            case.check_fits()
            earlier = options.trials_from.get(name, {})
            results[name] = race(case, options.contenders, options.repeats, nats, earlier)
    print(", ".join(f"{name}: {value}" for name, value in setup.items()), end="\n\n")
    print(*report.paragraphs(results, options.tokens), sep="\n\n")
    if options.json:
        everything = {"setup": setup, "results": results, "ratios": report.ratios(results)}
        options.json.write_text(json.dumps(everything, indent=1) + "\n")
    if options.chart:
        options.chart.write_text(chart.svg(results, memory))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run peers", description=__doc__)
    for flag, known in (("--cases", CASES), ("--contenders", LABELS)):
        parser.add_argument(
            flag,
            type=lambda text, known=known: _some_of(known, text),
            help=f"some of {', '.join(known)}, joined by commas",
        )
    parser.set_defaults(cases=list(CASES))
    parser.add_argument("--device", default=devices.HOST, help="or two, like cuda:0,cuda:1")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=CASES["A"].tokens)
    parser.add_argument("--json", type=Path, metavar="FILE", help="with every sample and trial")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="an SVG")
    parser.add_argument(
        "--trials-from",
        type=_earlier_results,
        default={},
        metavar="FILE",
        help="an earlier --json, whose winning settings are used without new trials",
    )
    options = parser.parse_args()
    options.device = devices.parse_pair("--device", options.device)
    on_host = [name == devices.HOST for name in options.device]
    if any(on_host) != all(on_host):
        parser.error("--device must put both sides on devices, or neither")
    possible = ON_HOST if all(on_host) else ON_DEVICES
    options.contenders = options.contenders or list(possible)
    if set(options.contenders) - possible.keys():
        parser.error(f"with this --device, the contenders are {', '.join(possible)}")
    if "nixl-layers" in options.contenders and "nixl-device" not in options.contenders:
        parser.error("nixl-layers takes its settings from nixl-device, so name that too")
    if options.repeats < 1 or options.tokens < 1 or options.tokens % TOKEN_STEP:
        parser.error(f"--repeats must be positive, and --tokens a multiple of {TOKEN_STEP}")
    for path in (options.json, options.chart):
        if path and not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    return options


def _some_of(known: Collection[str], text: str) -> list[str]:
    if unknown := set(text.split(",")) - set(known):
        raise argparse.ArgumentTypeError(f"{unknown.pop()!r} is not one of {', '.join(known)}")
    return [name for name in known if name in text.split(",")]


def _earlier_results(path: str) -> report.Results:
    try:
        return dict(json.loads(Path(path).read_text())["results"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"{path} is not a --json file ({error!r})") from None


def _only_loopback() -> bool:
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    return all(link["ifname"] == "lo" for link in links if link)


def _memory(source: str, target: str) -> str:
    def describe(name: str) -> str:
        if in_host_memory(name):
            return "CPU memory" if name == devices.HOST else f"CPU memory as {name}"
        import torch

        return f"{name} ({torch.cuda.get_device_name(name)})"

    return " to ".join(map(describe, dict.fromkeys([source, target])))


def _machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    versions = {package.name: package.version for package in metadata.distributions()}
    return {
        "cpu": next(models, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "load at the start": round(os.getloadavg()[0], 1),
        "python": platform.python_version(),
        "native copy loop": copy.NATIVE,
        **{name: v for name, v in versions.items() if name.startswith(_PACKAGES)},
    }


if __name__ == "__main__":
    try:
        main()
    except KVBusError as error:
        sys.exit(f"peers: {error}")
