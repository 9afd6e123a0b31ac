"""Real servers with the rest of vLLM: its metrics, its router, offloading, sleep, and Dynamo."""

import json
import re
import sys

import pytest

from kvbus import control
from tests.engines import prompts
from tests.engines.servers import (
    MODEL,
    RELEASE,
    RequestFailed,
    Server,
    ends_of,
    free_port,
    running,
    wait_until,
)
from tests.engines.vllm.deployment import (
    ENGINE_ENV,
    ENGINE_FLAGS,
    NO_WORKER_PROCESS,
    Vllm,
    VllmPair,
    metric_of,
)

BLOCK = 32
BLOCK_BYTES = BLOCK * 30 * 2 * 3 * 64 * 4  # layers, K and V, heads, head size, float32
SUCCESS = 'outcome="success"'
GREEDY = {"model": "smol", "temperature": 0, "max_tokens": 16}


def test_rooms_show_in_vllms_own_metrics_and_log(pair):
    def figures(server):
        names = "wire_seconds_count", "room_seconds_count", "bytes_total"
        return [
            server.metric("kvbus_rooms_total", SUCCESS),
            *(server.metric(f"kvbus_{name}") for name in names),
        ]

    servers, prompt = (pair.prefill, pair.decode), prompts.story(50, sentences=8)
    pair.complete(prompts.story(51, sentences=1))
    pair.wait_until_no_pages_are_held()
    before = [figures(server) for server in servers]
    pair.complete(prompt)
    pair.wait_until_no_pages_are_held()
    blocks = -(-pair.prefill.count_tokens(prompt) // BLOCK)
    for server, old in zip(servers, before, strict=True):
        added = [now - then for now, then in zip(figures(server), old, strict=True)]
        assert added == [1, 1, 1, blocks * BLOCK_BYTES]
        assert server.metric("kvbus_bytes_total", 'transport="shm"') > 0
        assert 0 < server.metric("kvbus_wire_seconds_sum") < server.metric("kvbus_room_seconds_sum")

    mismatches = pair.decode.metric("kvbus_rooms_total", 'outcome="mismatch"')
    with pytest.raises(RequestFailed):
        pair.decode.complete("Another prompt", kv_transfer_params=pair.ticket(prompt))
    wait_until(
        lambda: pair.decode.metric("kvbus_rooms_total", 'outcome="mismatch"') == mismatches + 1,
        "the failure to count",
    )
    for line in (r"succeeded=[1-9]\d*, failed=\d+, MiB=[1-9]", r"succeeded=\d+, failed=[1-9]"):
        wait_until(lambda: re.search(f"KV Transfer metrics: {line}", pair.decode.log()), line)  # noqa: B023


def test_vllm_router_serves_completions_and_streamed_chats(pair, single):
    port = free_port()
    command = [
        *("vllm-router", "--vllm-pd-disaggregation", "--host", "127.0.0.1", "--port", port),
        *("--prefill", pair.prefill.url, "--decode", pair.decode.url),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
    ]
    prompt = prompts.story(52, sentences=8)
    chat = {**GREEDY, "messages": [{"role": "user", "content": "Name three rivers."}]}
    with running(router := Server("vllm-router", command, port)):
        before = pair.decode.tokens_loaded()
        answer = router.post("/v1/completions", {**GREEDY, "prompt": prompt}).json()
        assert answer["choices"][0]["text"] == single.complete(prompt)
        loaded = pair.decode.tokens_loaded()
        assert loaded - before == single.count_tokens(prompt)

        stream = router.post("/v1/chat/completions", {**chat, "stream": True}).text()
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")]
    text = "".join(event["choices"][0]["delta"].get("content") or "" for event in events)
    whole = single.post("/v1/chat/completions", chat).json()
    assert text == whole["choices"][0]["message"]["content"]
    assert pair.decode.tokens_loaded() > loaded
    pair.wait_until_no_pages_are_held()


class TestOffloadingAndSleep:
    """One pair serves both, since a server is slow to start."""

    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, real_servers, nats):
        offloading = {
            "kv_connector": "OffloadingConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {
                "cpu_bytes_to_use": 256 << 20,
                "spec_name": "HostOffloadingSpec",
                "spec_module_path": "tests.engines.vllm.gpu_only",
            },
        }

        def server(kv_role):
            options = {"nats": nats.url, "cluster": "sleepy", "bootstrap_timeout": 300}
            kvbus = {
                "kv_connector": "KVBusConnector",
                "kv_role": kv_role,
                "kv_connector_extra_config": options,
            }
            transfer = {
                "kv_connector": "MultiConnector",
                "kv_role": kv_role,
                "kv_connector_extra_config": {"connectors": [kvbus, offloading]},
            }
            worker = "--worker-cls", "tests.engines.vllm.gpu_only.UnmappingWorker"
            env = {**NO_WORKER_PROCESS, "VLLM_SERVER_DEV_MODE": "1"}
            return Vllm(f"multi-{kv_role}", *worker, transfer=transfer, env=env)

        pair = VllmPair(server("kv_producer"), server("kv_consumer"))
        with running(pair.prefill, pair.decode):
            yield pair

    def test_offloaded_kv_is_handed_off_and_handed_off_kv_is_offloaded(self, pair, single):
        def forget(server):
            pair.wait_until_no_pages_are_held()
            server.post("/reset_prefix_cache", {}).text()

        prompt = prompts.story(53, sentences=12)
        text, tokens = single.complete(prompt), single.count_tokens(prompt)
        whole_blocks = (tokens - 1) // BLOCK * BLOCK
        assert pair.complete_and_count(prompt) == (text, tokens)
        assert pair.prefill.tokens_loaded() == 0

        forget(pair.prefill)
        forget(pair.decode)
        assert pair.complete_and_count(prompt) == (text, tokens)
        assert pair.prefill.tokens_loaded() == whole_blocks

        forget(pair.decode)
        assert pair.decode.complete(prompt) == text
        assert pair.decode.tokens_loaded() == 2 * tokens + whole_blocks
        assert pair.decode.metric("kvbus_rooms_total", SUCCESS) == 2

    def test_prefill_sleeps_once_its_blocks_are_taken_and_serves_again(self, pair, single, nats):
        prompt = prompts.story(54, sentences=8)
        ticket = pair.ticket(prompt)
        sleeping = pair.prefill.post("/sleep", {})
        wait_until(lambda: "before sleeping" in pair.prefill.log(), "the sleep to wait")
        assert pair.decode.complete(prompt, kv_transfer_params=ticket) == single.complete(prompt)
        sleeping.text()
        assert roles_on_the_bus(nats) == {"decode"}

        pair.prefill.post("/wake_up", {}).text()
        prompt = prompts.story(55, sentences=8)
        expected = single.complete(prompt), single.count_tokens(prompt)
        assert pair.complete_and_count(prompt) == expected

    def test_a_request_that_reaches_a_sleeping_decode_loads_when_it_wakes(self, pair, single, nats):
        prompt, before = prompts.story(56, sentences=8), pair.decode.tokens_loaded()
        pair.decode.post("/sleep", {}).text()
        waiting = pair.decode.ask(prompt, kv_transfer_params=pair.ticket(prompt))
        wait_until(lambda: pair.decode.metric("num_requests_waiting"), "decode to queue it")
        pair.decode.post("/wake_up?tags=weights", {}).text()
        assert roles_on_the_bus(nats) == {"prefill"}

        pair.decode.post("/wake_up?tags=kv_cache", {}).text()
        assert waiting.json()["choices"][0]["text"] == single.complete(prompt)
        assert pair.decode.tokens_loaded() - before == single.count_tokens(prompt)
        pair.wait_until_no_pages_are_held()


def roles_on_the_bus(nats):
    with control.Client(nats=nats.url, cluster="sleepy") as fleet:
        return {reply.rank.split()[0] for reply in fleet.survey(control.Loads()).replies}


if ends_of("vllm")[0] == RELEASE:  # the nearest to the release that Dynamo pins

    def test_dynamo_serves_through_the_connector(single, nats, tmp_path):
        env = {
            **ENGINE_ENV,
            **NO_WORKER_PROCESS,
            "KVBUS_NATS": nats.url,
            "DYN_DISCOVERY_BACKEND": "file",
            "DYN_FILE_KV": str(tmp_path),
        }
        for listener in ("HTTP", "SYSTEM", "TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE"):
            env[f"DYN_{listener}_HOST"] = "127.0.0.1"

        def worker(mode, kv_role):
            port = free_port()
            transfer = json.dumps({"kv_connector": "KVBusConnector", "kv_role": kv_role})
            command = [
                *(sys.executable, "-m", "tests.engines.vllm.dynamo_worker", "--model", MODEL),
                *(*ENGINE_FLAGS, "--disaggregation-mode", mode, "--kv-transfer-config", transfer),
            ]
            return Server(f"dynamo-{mode}", command, port, {**env, "DYN_SYSTEM_PORT": str(port)})

        port = free_port()
        command = [sys.executable, "-m", "dynamo.frontend", "--http-port", port]
        frontend = Server("dynamo-frontend", command, port, env)
        prefill, decode = worker("prefill", "kv_producer"), worker("decode", "kv_consumer")
        prompt = prompts.story(57, sentences=8)
        with running(prefill, decode), running(frontend):
            wait_until(lambda: "smol" in frontend.get("/v1/models"), "Dynamo to find the model")
            answer = frontend.post("/v1/completions", {**GREEDY, "prompt": prompt}).json()
            assert answer["choices"][0]["text"] == single.complete(prompt)
            wait_until(lambda: metric_of(decode, "kvbus_rooms_total", SUCCESS) == 1, "the room")
            loaded = metric_of(decode, "external_prefix_cache_hits_total")
            assert loaded == single.count_tokens(prompt)
