"""Real vLLM servers with several ranks, and with MLA."""

import pytest
import torch
from transformers import AutoTokenizer, DeepseekV2Config, DeepseekV2ForCausalLM

from tests.engines import prompts
from tests.engines.servers import MODEL, running
from tests.engines.vllm.deployment import (
    FOR_PREFILL,
    NO_WORKER_PROCESS,
    SHARED_NUMA_NODE,
    VllmPair,
    with_kvbus,
)

# PP fails on vLLM's CPU runner without a warm-up, which it does only when asked to compile.
WARM_UP = ("--no-enforce-eager", "--compilation-config", '{"mode": 1, "backend": "eager"}')
NO_COMPILING = {"TORCHDYNAMO_DISABLE": "1"}


def test_tp3_prefill_to_pp2_decode(real_servers, nats, single):
    prefill = with_kvbus("tp3", "kv_producer", nats, "--tensor-parallel-size", 3)
    decode = with_kvbus(
        "pp2", "kv_consumer", nats, "--pipeline-parallel-size", 2, *WARM_UP, env=NO_COMPILING
    )
    pair = VllmPair(prefill, decode)
    with running(prefill, decode):
        for prompt in (prompts.story(30, sentences=18), prompts.story(31, sentences=18)):
            assert pair.complete(prompt) == single.complete(prompt)
        assert decode.tokens_loaded() > 2 * 128
        pair.wait_until_no_pages_are_held()


def test_dp2_prefill(pair, nats, single):
    prefill = with_kvbus(
        "dp2", "kv_producer", nats, "--data-parallel-size", 2, env=SHARED_NUMA_NODE
    )
    with running(prefill):
        # While one rank is busy, vLLM sends the next request to the other.
        batch = [prompts.story(seed, sentences=18) for seed in (32, 33, 34)]
        calls = [prefill.ask(prompt, **FOR_PREFILL) for prompt in batch]
        tickets = [call.json()["kv_transfer_params"] for call in calls]
        assert len({ticket["remote_engine_id"] for ticket in tickets}) == 2
        for prompt, ticket in zip(batch, tickets, strict=True):
            assert pair.decode.complete(prompt, kv_transfer_params=ticket) == single.complete(
                prompt
            )
        VllmPair(prefill, pair.decode).wait_until_no_pages_are_held()


@pytest.fixture
def mla_model(tmp_path):
    """DeepSeek-V2's attention with random weights, large enough for the prompt to matter."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = DeepseekV2Config(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        first_k_dense_replace=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        initializer_range=0.1,
    )
    DeepseekV2ForCausalLM(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    return tmp_path


def test_mla(real_servers, nats, mla_model):
    def generate(server, tokens, count, **fields):
        call = server.ask(tokens, max_tokens=count, return_token_ids=True, **fields)
        return call.json()["choices"][0]["token_ids"]

    prefill, decode = (
        with_kvbus(f"mla-{role}", role, nats, model=mla_model, env=NO_WORKER_PROCESS)
        for role in ("kv_producer", "kv_consumer")
    )
    with running(prefill, decode):
        # vLLM's CPU kernels for MLA prefill and decode disagree on this model. A plain server
        # changes kernel after its first token, so the hand-off is made at that same point.
        prompt = list(range(1000, 1150))
        first, *rest = generate(prefill, prompt, 16)
        prompt.append(first)
        ticket = VllmPair(prefill, decode).ticket(prompt)
        assert generate(decode, prompt, 15, kv_transfer_params=ticket) == rest
        assert decode.tokens_loaded() == len(prompt)
