"""Real servers with tiny models of the families that have several kinds of cache.

Each family costs two servers. Decode, asked without parameters, is the single server.
"""

import pytest

from tests.engines.servers import running
from tests.engines.vllm import tiny
from tests.engines.vllm.deployment import NO_WORKER_PROCESS, VllmPair, with_kvbus

BFLOAT16 = ("--dtype", "bfloat16")
REAL_WINDOWS = ("--no-disable-hybrid-kv-cache-manager",)
ZEROING = {
    "kv_connector": "ZeroingConnector",
    "kv_connector_module_path": "tests.engines.vllm.zeroing",
}
# Each family's flags, and what it keeps beside full attention.
FAMILIES = {
    "Qwen3Next": (BFLOAT16, "state"),
    "Qwen3_5": (BFLOAT16, "state"),
    "Llama4": ((), "chunk"),
    "Gemma3": (REAL_WINDOWS, "window"),
    "GptOss": ((*BFLOAT16, *REAL_WINDOWS), "window"),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, real_servers, nats, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("model")
    tiny.build(name).save_pretrained(folder)
    flags, keeps = FAMILIES[name]
    common = {"model": folder, "env": NO_WORKER_PROCESS}
    prefill = with_kvbus(f"{name}-p", "kv_producer", nats, *tiny.FLAGS, *flags, **common, **ZEROING)
    decode = with_kvbus(f"{name}-d", "kv_consumer", nats, *tiny.FLAGS, *flags, **common)
    with running(prefill, decode):
        yield prefill, decode, keeps
        VllmPair(prefill, decode).wait_until_no_pages_are_held()


@pytest.mark.parametrize("length", [5, 79, 127, 128, 320, 401])
def test_log_probs_are_a_single_servers(family, length):
    prefill, decode, _ = family
    tokens, expected = tiny.alone(decode, tiny.prompt(length, length), **tiny.new_salt())
    assert tiny.handed_off(prefill, decode, tokens, **tiny.new_salt()) == (expected, length)


def test_a_longer_prompt_loads_only_what_decode_lacks(family):
    prefill, decode, _ = family
    single, pair, start = tiny.new_salt(), tiny.new_salt(), tiny.prompt(1, 320)
    for rest in ([], tiny.prompt(2, 100)):
        tokens, expected = tiny.alone(decode, start + rest, **single)
        result, loaded = tiny.handed_off(prefill, decode, tokens, **pair)
        assert result == expected
        cached = {320 // block * block if rest else 0 for block in (32, 96, 128)}  # vLLM picks it
        assert len(start + rest) - loaded in cached


@pytest.mark.parametrize("full", [False, True], ids=["its own kind", "full attention"])
def test_each_kind_of_cache_matters(family, full):
    prefill, decode, keeps = family
    tokens, (_, expected) = tiny.alone(decode, tiny.prompt(3, 240), **tiny.new_salt())
    zero = ["full" if full else keeps]
    (_, logprobs), loaded = tiny.handed_off(prefill, decode, tokens, zero, **tiny.new_salt())
    assert loaded == 240
    assert logprobs != pytest.approx(expected.expected, abs=0.02)
