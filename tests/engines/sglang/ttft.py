"""Time to first token through kvbus and through Mooncake, both over TCP, in one run.

tests/engines/isolated sglang-1.0.1 python -m tests.engines.sglang.ttft
"""

from kvbus.tools.local.nats_server import NatsServer
from tests.engines import ttft
from tests.engines.servers import NATS_SERVER, running
from tests.engines.sglang.servers import Pair, Site


def main():
    with NatsServer(NATS_SERVER) as nats:
        sites = {
            "kvbus, tcp": Site(nats.url, KVBUS_TRANSPORTS="tcp"),
            "Mooncake, TCP": Site(nats.url, "mooncake_tcp"),
        }
        pairs = {
            name: Pair(site, site.prefill(f"ttft-prefill-{n}"), site.decode(f"ttft-decode-{n}"))
            for n, (name, site) in enumerate(sites.items())
        }
        with running(*(server for p in pairs.values() for server in (p.prefill, p.decode))):
            ttft.compare(pairs)
            for name, pair in pairs.items():
                _print_transfers(name, pair.prefill)


def _print_transfers(name, prefill):
    """SGLang times this last stage alike for every backend."""
    series, stage = "per_stage_req_latency_seconds", 'stage="prefill_transfer_kv_cache"'
    mean_s = prefill.metric(f"{series}_sum", stage) / prefill.metric(f"{series}_count", stage)
    print(f"{name}: {1000 * mean_s:.1f} ms from the last forward pass to Success, on average")


if __name__ == "__main__":
    main()
