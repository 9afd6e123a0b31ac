"""Real servers around tiny models with random weights, for what SmolLM2 can't show.

It has no MLA, and SGLang can't split its tied embeddings over PP stages.
"""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DeepseekV2Config, LlamaConfig

from tests.engines import prompts
from tests.engines.servers import MODEL, RequestFailed, running
from tests.engines.sglang.servers import Pair, Site


class Tiny:
    def __init__(self, folder, kind, **fields):
        torch.manual_seed(0)
        self._tokenizer = AutoTokenizer.from_pretrained(MODEL)
        config = kind(
            vocab_size=len(self._tokenizer),
            hidden_size=128,
            intermediate_size=128,
            num_hidden_layers=3,
            num_attention_heads=4,
            initializer_range=0.1,  # large enough for the prompt to matter
            **fields,
        )
        self._model = AutoModelForCausalLM.from_config(config).eval()
        self._model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)

    def agrees_with(self, pair, seed):
        tokens = self._tokenizer.encode(prompts.story(seed))
        output = self._model.generate(torch.tensor([tokens]), max_new_tokens=8, do_sample=False)
        return pair.generate(tokens, 8)["output_ids"] == output[0, len(tokens) :].tolist()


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


def test_pp2_prefill_to_a_plain_decode(real_servers, nats, tmp_path):
    model = Tiny(tmp_path, LlamaConfig, num_key_value_heads=2)
    site = Site(nats.url, model=tmp_path)
    decode = site.decode("decode-pp1", "--disaggregation-decode-enable-radix-cache")
    pair = Pair(site, site.prefill("prefill-pp2", "--pp-size 2", 2), decode)
    with running(pair.prefill, pair.decode):
        assert model.agrees_with(pair, 43)
        assert model.agrees_with(pair, 43)  # most of it is cached by now
        with pair.both_stalled(prompts.story(44), rid="unwanted") as calls:
            pair.decode.post("/abort_request", {"rid": "unwanted"}).text()
            for call in calls:
                with pytest.raises(RequestFailed, match="aborted room"):
                    call.text()
        assert model.agrees_with(pair, 45)
        pair.wait_until_no_pages_are_held()
