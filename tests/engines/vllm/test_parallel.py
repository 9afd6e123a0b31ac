"""Real vLLM servers with several ranks, and with MLA."""

import pytest
import torch
from transformers import AutoTokenizer, DeepseekV2Config, DeepseekV2ForCausalLM

from tests.engines import prompts
from tests.engines.servers import MODEL, running
from tests.engines.vllm.deployment import FOR_PREFILL, VllmPair, with_kvbus


def check(pair, reference, seeds):
    for seed in seeds:
        prompt, loaded = prompts.story(seed, sentences=18), pair.decode.tokens_loaded()
        assert pair.complete(prompt) == reference.complete(prompt)
        assert pair.decode.tokens_loaded() - loaded > 128
    pair.wait_until_no_pages_are_held()


def test_tp3_prefill_to_pp2_decode(real_servers, nats, single):
    prefill = with_kvbus("tp3", "kv_producer", nats, "--tensor-parallel-size", 3)
    decode = with_kvbus("pp2", "kv_consumer", nats, "--pipeline-parallel-size", 2)
    with running(prefill, decode):
        check(VllmPair(prefill, decode), single, (30, 31))


def test_dp2_prefill(pair, nats, single):
    prefill = with_kvbus("dp2", "kv_producer", nats, "--data-parallel-size", 2)
    with running(prefill):
        two_ranks = VllmPair(prefill, pair.decode)
        # While one rank is busy, vLLM sends the next request to the other.
        batch = [prompts.story(seed, sentences=18) for seed in (32, 33, 34)]
        calls = [prefill.ask(prompt, **FOR_PREFILL) for prompt in batch]
        tickets = [call.json()["kv_transfer_params"] for call in calls]
        assert len({ticket["remote_engine_id"] for ticket in tickets}) == 2
        for prompt, ticket in zip(batch, tickets, strict=True):
            assert pair.decode.complete(prompt, kv_transfer_params=ticket) == single.complete(
                prompt
            )
        two_ranks.wait_until_no_pages_are_held()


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
    prefill = with_kvbus("mla-prefill", "kv_producer", nats, model=mla_model)
    decode = with_kvbus("mla-decode", "kv_consumer", nats, model=mla_model)
    with running(prefill, decode):
        check(VllmPair(prefill, decode), prefill, (35, 36))
