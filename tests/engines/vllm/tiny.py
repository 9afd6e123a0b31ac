"""Tiny models of real families with random weights, and a comparison of their log-probs."""

import itertools
import random

import pytest
import torch
import transformers

from tests.engines.vllm.deployment import FOR_PREFILL

VOCABULARY = 512
FLAGS = ("--skip-tokenizer-init", "--max-num-batched-tokens", 256, "--enable-prefix-caching")
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,  # large enough for the prompt to matter
    "tie_word_embeddings": False,
}
_GATED_DELTA = {"head_dim": 128, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_FEW_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
_ALTERNATING = {"sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"] * 2}
_FIELDS = {
    "Qwen3Next": {
        **_GATED_DELTA,
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    },
    "Qwen3_5": _GATED_DELTA,
    "Llama4": {**_FEW_EXPERTS, "intermediate_size_mlp": 128, "attention_chunk_size": 64},
    "GptOss": {**_FEW_EXPERTS, **_ALTERNATING, "head_dim": 64},
    "Gemma3": {**_ALTERNATING, "query_pre_attn_scalar": 32, "tie_word_embeddings": True},
}
_salts = itertools.count()


def build(family, seed=0):
    torch.manual_seed(seed)
    model_class = getattr(transformers, f"{family}ForCausalLM")
    model = model_class(model_class.config_class(**{**_COMMON, **_FIELDS[family]}))
    for name, weights in model.named_parameters():
        if name.endswith("A_log"):  # a state that forgets slowly
            weights.data.fill_(-3)
    return model


def prompt(seed, length):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


def new_salt():
    """Gives requests a prefix cache of their own."""
    return {"cache_salt": f"salt-{next(_salts)}"}


def generate(server, tokens, count, **fields):
    """Each token, and its log-prob."""
    options = {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
    [choice] = server.ask(tokens, max_tokens=count, ignore_eos=True, **options, **fields).json()[
        "choices"
    ]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def alone(server, tokens, **fields):
    """A prompt one token longer, and how a single server goes on from there.

    That server then runs the prompt's last token as a step of its own, as a decode server does.
    So the two use the same kernels, and may be compared closely even in bfloat16.
    """
    (first, *rest), logprobs = generate(server, tokens, 9, **fields)
    return [*tokens, first], (rest, pytest.approx(logprobs[1:], abs=1e-3))


def handed_off(prefill, decode, tokens, zero=(), **fields):
    """How decode goes on, and how many tokens it loaded."""
    params = {**FOR_PREFILL["kv_transfer_params"], "zero": list(zero)}
    answer = prefill.ask(tokens, max_tokens=1, kv_transfer_params=params, **fields).json()
    before = decode.tokens_loaded()
    result = generate(decode, tokens, 8, kv_transfer_params=answer["kv_transfer_params"], **fields)
    return result, decode.tokens_loaded() - before
