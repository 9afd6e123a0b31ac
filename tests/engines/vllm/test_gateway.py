import subprocess

import pytest

from kvbus.tools.local.nats_server import NatsServer
from tests.engines import examples, prompts
from tests.engines.fronted import FailoverCases, FrontedCases, name_of, series, service
from tests.engines.servers import MODEL, NATS_SERVER, Call, program, running, wait_until
from tests.engines.vllm import tiny
from tests.engines.vllm.commanded import NO_COMPILING, llama, saved
from tests.engines.vllm.deployment import ENGINE_ENV, ENGINE_FLAGS, NO_WORKER_PROCESS, with_kvbus


def test_the_deployment_files_command_lines_serve(real_servers, nats):
    env = ENGINE_ENV | NO_WORKER_PROCESS
    assert examples.first_word_through_a_gateway("vllm", nats, ENGINE_FLAGS, env) == " Paris"


class TestFailover(FailoverCases):
    @pytest.fixture(scope="class")
    def nats(self):
        with NatsServer(NATS_SERVER) as server:
            yield server

    @pytest.fixture(scope="class")
    def twins(self, real_servers, nats, tmp_path_factory):
        flags = (*tiny.FLAGS, "--kv-cache-memory-bytes", 16 << 20, "--served-model-name", "tiny")
        same = {"model": saved(llama(0), tmp_path_factory.mktemp("tiny"))}
        same["env"] = NO_WORKER_PROCESS | NO_COMPILING
        twins = {
            role: [with_kvbus(f"{role}-twin{n}", kv_role, nats, *flags, **same) for n in range(2)]
            for role, kv_role in (("prefill", "kv_producer"), ("decode", "kv_consumer"))
        }
        with running(*twins["prefill"], *twins["decode"]):
            yield twins

    def test_turns_hit_the_servers_own_prefix_caches(self, twins, gateway):
        def hits():
            return {
                role: sum(s.metric("prefix_cache_hits_total") for s in twins[role])
                for role in twins
            }

        before = hits()
        for length in (64, 128, 192, 256):
            for user in range(5):
                body = {"model": "tiny", "prompt": tiny.prompt(f"user {user}", length + 1)}
                gateway.post("/v1/completions", {**body, "max_tokens": 1}).text()
        all_hit = {role: count + 5 * (64 + 128 + 192) for role, count in before.items()}
        wait_until(lambda: hits() == all_hit, "every earlier turn to have been a hit")


class TestGateway(FrontedCases):
    engine = "vllm"

    def test_a_prefill_that_keeps_no_kv_is_counted(self, pair, single, body):
        urls = ["--prefill-urls", single.url, "--decode-urls", pair.decode.url]
        with running(gateway := service("gateway-astray", ["--engine", "vllm", *urls])):
            answer = gateway.post("/v1/completions", {**body, "prompt": prompts.SHORT[0]}).json()
            assert answer["choices"][0]["text"] == single.complete(prompts.SHORT[0], 8)
            labels = {"server": name_of(single), "outcome": "no_hand_off"}
            wait_until(lambda: series(gateway, "server_attempts_total", 1, **labels), "the count")

    def test_a_later_turn_can_skip_prefill(self, pair, single, body, nats):
        urls = ["--prefill-urls", pair.prefill.url, "--decode-urls", pair.decode.url]
        flags = ["--engine", "vllm", "--local-prefill-tokens", 32, *urls]
        with running(gateway := service("gateway-skipping", flags)):
            for skipped, prompt in enumerate(
                [prompts.story("turn", 12), prompts.story("turn", 12) + " turn"]
            ):
                answer = gateway.post("/v1/completions", {**body, "prompt": prompt}).json()
                assert answer["choices"][0]["text"] == single.complete(prompt, 8)
                assert series(gateway, "skipped_prefills_total") == [skipped]

    def test_a_proxy_can_give_a_ticket_back(self, pair):
        room = pair.ticket(prompts.story("given back", 6))["remote_room"]
        url = f"{pair.prefill.url}/v1/kvbus/rooms/{room}"
        wait_until(lambda: Call(url).json()["state"] == "open", "the room")
        assert Call(url, method="DELETE").json()["code"] == "aborted"
        wait_until(lambda: pair.pages_in_use() == (0, 0), "the blocks to be free", timeout=15)

    def test_vllms_own_benchmark_runs_with_no_warning(self, gateway):
        sizes = "--num-prompts 4 --random-input-len 32 --random-output-len 4 --temperature 0"
        command = [program("vllm"), "bench", "serve", "--base-url", gateway.url, *sizes.split()]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        output = done.stdout + done.stderr
        assert [line.split()[-1] for line in output.splitlines() if "ful requests:" in line] == [
            "4"
        ]
        own = output.partition("Namespace(")[2] or output  # before it come those of vLLM's imports
        assert [line for line in own.splitlines() if "warn" in line.lower()] == []
        assert MODEL in gateway.get("/v1/models")
