"""Real servers around tiny models with random weights, for the caches that SmolLM2 lacks."""

from transformers import DeepseekV2Config, Gemma3TextConfig

from tests.engines import prompts
from tests.engines.servers import RELEASE, running
from tests.engines.sglang.servers import Pair, Site
from tests.engines.sglang.tiny import Tiny, log_probs, same


def test_gemma_3_with_its_sliding_window(real_servers, nats, tmp_path):
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    shape = {"num_key_value_heads": 2, "head_dim": 32, "query_pre_attn_scalar": 32}
    model = Tiny(tmp_path, Gemma3TextConfig, sliding_window=40, layer_types=kinds, **shape)
    one_pool = RELEASE == "sglang-0.5.23"  # which gives Gemma's windows no pool of their own
    site = Site(nats.url, model=tmp_path, **({} if one_pool else {"TEST_WINDOW": "1"}))
    pair = Pair(site, site.prefill("prefill-gemma"), site.decode("decode-gemma"))
    single = site.single("single-gemma")
    with running(pair.prefill, pair.decode, single):
        for prompt in (model.prompt(46), model.prompt(47)[:23]):
            assert log_probs(pair, prompt) == same(log_probs(single, prompt))
        with site.switched_on("zero" if one_pool else "zero-window"):
            assert log_probs(pair, model.prompt(48)) != same(log_probs(single, model.prompt(48)))
        pair.wait_until_no_pages_are_held()


def test_mla_from_tp1_to_tp2(real_servers, nats, tmp_path):
    rope = {"rope_type": "yarn", "factor": 1.0, "original_max_position_embeddings": 2048}
    model = Tiny(
        tmp_path,
        DeepseekV2Config,
        num_key_value_heads=4,
        first_k_dense_replace=3,
        moe_layer_freq=1,
        q_lora_rank=None,
        rope_parameters={**rope, "rope_theta": 10000.0},
    )
    site = Site(nats.url, model=tmp_path, TEST_MLA="1")
    pair = Pair(site, site.prefill("prefill-mla"), site.decode("decode-mla", "--tp-size 2", 2))
    with running(pair.prefill, pair.decode):
        with pair.stalled(prompts.story(40)) as call:
            call.hang_up()
        assert model.agrees_with(pair, 41)
        with site.switched_on("zero"):
            assert not model.agrees_with(pair, 42)
        pair.wait_until_no_pages_are_held()
