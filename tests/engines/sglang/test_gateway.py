import pytest

from kvbus.tools.local.nats_server import NatsServer
from tests.engines import examples, prompts
from tests.engines.fronted import FailoverCases, FrontedCases
from tests.engines.servers import NATS_SERVER, RequestFailed, running
from tests.engines.sglang.servers import ON_A_CPU, Site, cpu_env, greedy
from tests.engines.sglang.tiny import Tiny


def test_the_deployment_files_command_lines_serve(real_servers, nats):
    flags = f"{ON_A_CPU} --served-model-name smol --sleep-on-idle"
    flags += " --disaggregation-decode-retraction-backup cpu_tensor"
    word = examples.first_word_through_a_gateway("sglang", nats, flags.split(), cpu_env())
    assert word == " Paris"


class TestFailover(FailoverCases):
    @pytest.fixture(scope="class")
    def nats(self):
        with NatsServer(NATS_SERVER) as server:
            yield server

    @pytest.fixture(scope="class")
    def twins(self, real_servers, nats, tmp_path_factory):
        site = Site(nats.url, model=Tiny(tmp_path_factory.mktemp("tiny")).folder)
        twins = {
            role: [make(f"{role}-twin{n}", "--served-model-name tiny") for n in range(2)]
            for role, make in (("prefill", site.prefill), ("decode", site.decode))
        }
        with running(*twins["prefill"], *twins["decode"]):
            yield twins


class TestGateway(FrontedCases):
    engine = "sglang"

    def test_a_batch_on_its_own_route_has_each_prompts_log_probs(self, gateway, single):
        body = greedy("", 4, return_logprob=True, logprob_start_len=0) | {"text": prompts.SHORT[:2]}
        ours, expected = (server.post("/generate", body).json() for server in (gateway, single))
        assert [each["text"] for each in ours] == [each["text"] for each in expected]
        for each, alone in zip(ours, expected, strict=True):
            got, wanted = (
                [v for v, *_ in x["meta_info"]["input_token_logprobs"]] for x in (each, alone)
            )
            assert len(got) > 2
            assert got[1:] == pytest.approx(wanted[1:], abs=1e-3)
        with pytest.raises(RequestFailed, match=r"status 400.*`n` must be 1"):
            gateway.post("/generate", {"text": "a", "sampling_params": {"n": 2}}).text()
