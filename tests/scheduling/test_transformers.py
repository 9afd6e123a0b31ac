"""The helpers for engines built on transformers, against its own models' caches."""

import dataclasses
import json

import pytest

import kvbus

_SMALL = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": 64}
_GQA = {"num_key_value_heads": 2, "intermediate_size": 16}
FAMILIES = {
    "llama": _GQA,
    "qwen3": {**_GQA, "head_dim": 16},
    "gemma": {**_GQA, "head_dim": 12},
    "phi3": {**_GQA, "pad_token_id": 0},
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 16},
    "gpt_bigcode": {},
    "opt": {"ffn_dim": 16, "word_embed_proj_dim": 32},
    "falcon": {},
}


def tiny(family):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SMALL, **FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.xdist_group("tiny-model")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_cache_comes_back_from_a_pool_that_was_laid_out_from_the_config(family):
    import torch
    import transformers

    model, tokens, pages = tiny(family), torch.arange(12)[None], [4, 0, 2]
    layout = kvbus.KVLayout.from_config(model.config, page_size=4, dtype="float32")
    copier = kvbus.DynamicCacheCopier(kvbus.KVPool.allocate(layout, pages=5))
    cache, again = transformers.DynamicCache(), transformers.DynamicCache()
    for start, stop in ((0, 6), (6, 11)):
        model(tokens[:, start:stop], past_key_values=cache, use_cache=True)
        copier.store(cache, pages, start=start)
    assert copier.layout_of(cache, 4) == layout
    copier.load(again, pages, 11)
    logits = [model(tokens[:, 11:], past_key_values=each).logits for each in (cache, again)]
    assert torch.equal(*logits)
    with pytest.raises(kvbus.UsageError, match="must be empty"):
        copier.load(again, pages, 11)
    with pytest.raises(kvbus.UsageError, match="12 tokens fill 3 pages, but 2 were given"):
        copier.store(cache, pages[:2])
    wider = kvbus.KVPool.allocate(dataclasses.replace(layout, kv_heads=8), pages=5)
    with pytest.raises(kvbus.UsageError, match="in the cache, not"):
        kvbus.DynamicCacheCopier(wider).store(cache, pages)


def test_a_config_may_be_a_folder_nested_or_of_mla(tmp_path):
    sizes = {**_SMALL, "num_key_value_heads": 4, "head_dim": 8}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": sizes, "dtype": "bfloat16"}))
    assert kvbus.KVLayout.from_config(tmp_path, page_size=8) == kvbus.KVLayout.attention(
        layers=2, kv_heads=4, head_dim=8, dtype="bfloat16", page_size=8
    )
    mla = {**_SMALL, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "torch_dtype": "float16"}
    assert kvbus.KVLayout.from_config(mla, page_size=1) == kvbus.KVLayout.mla(
        layers=2, latent_dim=576, dtype="float16", page_size=1
    )


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({**_SMALL, "linear_num_key_heads": 16}, "`linear_num_key_heads` has no plain KV cache"),
        ({**_SMALL, "layer_types": ["full_attention", "conv"]}, "`conv` has no plain"),
        ({"text_config": _SMALL}, "lacks its heads' sizes"),
        ({**_SMALL, "v_head_dim": 4}, "K and V differ"),
        ({"hidden_size": 8}, "has no num_hidden_layers"),
        ("org/model", "can't read a model's config at org/model"),
        (7, "config must be"),
    ],
)
def test_a_config_that_says_too_little_or_too_much_is_refused(config, words):
    with pytest.raises(kvbus.UsageError, match=words):
        kvbus.KVLayout.from_config(config, page_size=1, dtype="float16")
