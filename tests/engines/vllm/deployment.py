"""vLLM servers on the CPU, and the proxy's part between them."""

import contextlib
import json
import re

from tests.engines.cases import Pair
from tests.engines.servers import MODEL, RELEASE, Server, free_port, program, wait_until

KVBUS = {"kv_connector": "KVBusConnector", "kv_connector_module_path": "kvbus.integrations.vllm"}
# One process fewer to start. Without it, even a single rank runs apart from the scheduler.
NO_WORKER_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
ENGINE_FLAGS = (
    *("--served-model-name", "smol", "--dtype", "float32", "--enforce-eager"),
    *("--max-model-len", 1024, "--max-num-seqs", 4, "--max-num-batched-tokens", 128),
    *("--block-size", 32, "--kv-cache-memory-bytes", 256 << 20, "--gpu-memory-utilization", 0.1),
)
ENGINE_ENV = {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
# Otherwise each DP rank needs a NUMA node of its own.
SHARED_NUMA_NODE = {
    "VLLM_CPU_SIM_MULTI_NUMA": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "auto",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
}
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
    def __init__(self, name, *flags, transfer=None, env=None, model=MODEL, release=RELEASE):
        port = free_port()
        command = [
            *(program("vllm", release), "serve", model, "--host", "127.0.0.1", "--port", port),
            *ENGINE_FLAGS,
            *flags,
            *(("--kv-transfer-config", json.dumps(transfer)) if transfer else ()),
        ]
        super().__init__(f"vllm-{name}", command, port, {**ENGINE_ENV, **(env or {})})

    def ask(self, prompt, **fields):
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 16, **fields}
        return self.post("/v1/completions", body)

    def complete(self, prompt, max_tokens=16, **fields):
        return self.ask(prompt, max_tokens=max_tokens, **fields).json()["choices"][0]["text"]

    def metric(self, name, label=""):
        return metric_of(self, name, label)

    def count_tokens(self, prompt):
        return self.post("/tokenize", {"prompt": prompt}).json()["count"]

    def tokens_loaded(self):
        return self.metric("external_prefix_cache_hits_total")


def metric_of(server, name, label=""):
    """The sum of a vLLM metric's series, or of those with a label such as `outcome="success"`."""
    values = re.findall(
        rf"^vllm:{name}{{.*{label}.*}} (\S+)$", server.get("/metrics"), re.MULTILINE
    )
    assert values, f"{server.name} has no metric {name} {label}"
    return sum(map(float, values))


def with_kvbus(name, kv_role, nats, *flags, model=MODEL, env=None, release=RELEASE, **transfer):
    transfer = {**KVBUS, "kv_role": kv_role, **transfer}
    env = {"KVBUS_NATS": nats.url, **(env or {})}
    return Vllm(name, *flags, transfer=transfer, env=env, model=model, release=release)


class VllmPair(Pair):
    def ticket(self, prompt, **fields):
        return self.prefill.ask(prompt, **FOR_PREFILL, **fields).json()["kv_transfer_params"]

    def complete(self, prompt, max_tokens=16):
        return self.decode.complete(prompt, max_tokens, kv_transfer_params=self.ticket(prompt))

    def complete_and_count(self, prompt):
        """The text, and how many tokens decode loaded for it."""
        before = self.decode.tokens_loaded()
        text = self.complete(prompt)
        return text, self.decode.tokens_loaded() - before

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
