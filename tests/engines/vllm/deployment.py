"""vLLM servers on the CPU, and the proxy's part between them."""

import contextlib
import json
import re

from tests.engines.cases import Pair
from tests.engines.servers import MODEL, Server, free_port, wait_until

KVBUS = {"kv_connector": "KVBusConnector", "kv_connector_module_path": "kvbus.integrations.vllm"}
# One process fewer to start. Without it, even a single rank runs apart from the scheduler.
NO_WORKER_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
# What vLLM's own proxies add to the request that goes to prefill.
FOR_PREFILL = {
    "max_tokens": 1,
    "kv_transfer_params": {
        "do_remote_decode": True,
        "do_remote_prefill": False,
        "remote_engine_id": None,
        "remote_block_ids": None,
        "remote_host": None,
        "remote_port": None,
    },
}


class Vllm(Server):
    def __init__(self, name, *flags, transfer=None, env=None, model=MODEL):
        port = free_port()
        command = [
            *("vllm", "serve", model, "--served-model-name", "smol"),
            *("--host", "127.0.0.1", "--port", port, "--dtype", "float32", "--enforce-eager"),
            *("--max-model-len", 1024, "--max-num-seqs", 4, "--max-num-batched-tokens", 128),
            *("--block-size", 32, "--kv-cache-memory-bytes", 256 << 20),
            *("--gpu-memory-utilization", 0.1, *flags),
            *(("--kv-transfer-config", json.dumps(transfer)) if transfer else ()),
        ]
        env = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", **(env or {})}
        super().__init__(f"vllm-{name}", command, port, env)

    def ask(self, prompt, **fields):
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 16, **fields}
        return self.post("/v1/completions", body)

    def complete(self, prompt, max_tokens=16, **fields):
        return self.ask(prompt, max_tokens=max_tokens, **fields).json()["choices"][0]["text"]

    def metric(self, name):
        values = re.findall(rf"^vllm:{name}{{.*}} (\S+)$", self.get("/metrics"), re.MULTILINE)
        assert values, f"{self.name} has no metric {name}"
        return sum(map(float, values))

    def tokens_loaded(self):
        return self.metric("external_prefix_cache_hits_total")


def with_kvbus(name, kv_role, nats, *flags, model=MODEL, env=None, **transfer):
    transfer = {**KVBUS, "kv_role": kv_role, **transfer}
    env = {"KVBUS_NATS": nats.url, **(env or {})}
    return Vllm(name, *flags, transfer=transfer, env=env, model=model)


class VllmPair(Pair):
    def ticket(self, prompt, **fields):
        return self.prefill.ask(prompt, **FOR_PREFILL, **fields).json()["kv_transfer_params"]

    def complete(self, prompt, max_tokens=16):
        return self.decode.complete(prompt, max_tokens, kv_transfer_params=self.ticket(prompt))

    @contextlib.contextmanager
    def stalled(self, prompt):
        self.wait_until_no_pages_are_held()
        ticket = self.ticket(prompt)
        with self.prefill.frozen():
            call = self.decode.ask(prompt, kv_transfer_params=ticket)
            wait_until(lambda: self.decode.metric("kv_cache_usage_perc"), "decode to take blocks")
            yield call

    def pages_in_use(self):
        return tuple(s.metric("kv_cache_usage_perc") for s in (self.prefill, self.decode))
