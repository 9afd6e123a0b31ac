"""The dry run and the reload of an update, on other kinds of model than a Llama.

A child process holds each engine, with no server around it.
"""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from kvbus import UsageError
from kvbus.weights import Offer
from tests.engines.vllm import tiny
from tests.engines.vllm.commanded import NO_COMPILING
from tests.engines.vllm.deployment import ENGINE_ENV, NO_WORKER_PROCESS


# Experts with biases; recurrent layers with a shared expert; and tied embeddings.
@pytest.mark.parametrize("family", ["GptOss", "Qwen3Next", "Gemma3"])
def test_a_family_takes_an_update_by_each_route(real_servers, nats, tmp_path, monkeypatch, family):
    for name, value in {**ENGINE_ENV, **NO_WORKER_PROCESS, **NO_COMPILING}.items():
        monkeypatch.setenv(name, value)
    if family != "Gemma3":
        monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    subprocess.run([sys.executable, __file__, family, nats.url, tmp_path], check=True)


def reload_experts_as_on_a_gpu():
    """vLLM packs a CPU's experts only as it builds their kernel, so have each reload build one."""
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod as Method

    from kvbus.integrations.vllm.agent import rehearsal

    set_up = Method._setup_kernel

    def anew(method, *args, **kwargs):
        method.moe_kernel = None
        set_up(method, *args, **kwargs)

    Method._setup_kernel = anew
    rehearsal.current_platform = SimpleNamespace(is_cpu=lambda: False)


def check(family, nats_url, root):
    from vllm import LLM, SamplingParams

    from kvbus.integrations.vllm.agent import updates

    def answer():
        sampling = SamplingParams(temperature=0, max_tokens=4, logprobs=0, detokenize=False)
        [result] = llm.generate({"prompt_token_ids": tiny.prompt(0, 40)}, sampling, use_tqdm=False)
        return result.outputs[0].token_ids, result.outputs[0].cumulative_logprob

    def update(kind, *args):
        update = updates.KINDS[kind](llm.llm_engine.model_executor.driver_worker.worker, *args)
        try:
            for step in (update.open, update.check, update.fetch, update.apply):
                step()
        finally:
            update.close()
        return answer()

    def offered(name, tensors):
        with Offer(f"{family}-{name}", tensors, nats=nats_url):
            return update("source", f"{family}-{name}", 60, {"nats": nats_url})

    first, second = (str(root / f"{family}-{seed}") for seed in (0, 1))
    for seed, folder in enumerate((first, second)):
        tiny.build(family, seed).bfloat16().save_pretrained(folder)
    sizes = {"max_model_len": 64, "max_num_seqs": 1, "kv_cache_memory_bytes": 64 << 20}
    modes = {"skip_tokenizer_init": True, "enforce_eager": True, "enable_prefix_caching": False}
    llm = LLM(first, gpu_memory_utilization=0.1, **sizes, **modes)

    old, tensors = answer(), load_file(f"{second}/model.safetensors")
    if family != "Gemma3":
        with pytest.raises(UsageError, match="unpacked"):
            update("folder", second)
        assert answer() == old
        if family == "Qwen3Next":
            llm.collective_rpc("reload_weights")
            assert answer() != old, "vLLM has mended its reload, so the refusal can go"
        reload_experts_as_on_a_gpu()
    assert (new := offered("whole", tensors)) != old
    assert update("folder", first) == old
    with pytest.raises(UsageError, match="embed_tokens"):
        offered("bad", {**tensors, "model.embed_tokens.weight": tensors["model.norm.weight"]})
    assert answer() == old
    assert update("folder", second) == new


if __name__ == "__main__":
    check(*sys.argv[1:3], Path(sys.argv[3]))
