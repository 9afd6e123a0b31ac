"""tests/engines/isolated vllm python -m tests.engines.vllm.ttft"""

import time

from kvbus.tools.local.nats_server import NatsServer
from tests.engines import ttft
from tests.engines.servers import NATS_SERVER, free_port, running
from tests.engines.vllm.deployment import NO_WORKER_PROCESS, Vllm, VllmPair, with_kvbus

ROLES = ("kv_producer", "kv_consumer")
WHOLE_PROMPTS = ("--max-num-batched-tokens", 1024)


def with_nixl(kv_role):
    transfer = {"kv_connector": "NixlConnector", "kv_role": kv_role, "kv_buffer_device": "cpu"}
    env = {
        **NO_WORKER_PROCESS,
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
    }
    return Vllm(f"ttft-nixl-{kv_role}", *WHOLE_PROMPTS, transfer=transfer, env=env)


def first_token(pair, prompt):
    started = time.perf_counter()
    ticket = pair.ticket(prompt)
    prefilled = time.perf_counter()
    pair.decode.complete(prompt, max_tokens=1, kv_transfer_params=ticket)
    ended = time.perf_counter()
    return {"": ended - started, ", after prefill": ended - prefilled}


def main():
    with NatsServer(NATS_SERVER) as nats:
        kvbus = [
            with_kvbus(f"ttft-{role}", role, nats, *WHOLE_PROMPTS, env=NO_WORKER_PROCESS)
            for role in ROLES
        ]
        nixl = [with_nixl(role) for role in ROLES]
        with running(*kvbus, *nixl):
            pairs = {"KVBusConnector": VllmPair(*kvbus), "NixlConnector": VllmPair(*nixl)}
            ttft.compare(pairs, measure=first_token)
            for name, pair in pairs.items():
                print(f"{name} loaded {pair.decode.tokens_loaded():.0f} tokens")


if __name__ == "__main__":
    main()
