"""Stand-ins for the GPU code at the very end of four commands. All of SGLang above them is real."""

import contextlib
import hashlib
import sys
from array import array
from types import SimpleNamespace

import torch
from safetensors.torch import load_file


def storage():
    """HiCache pins memory with CUDA, copies pages by a kernel, and compiles C++ to hash them."""
    from sglang.srt.mem_cache.cpp_utils import native_hash
    from sglang.srt.mem_cache.pool_host import base, common, mha

    def copy_pages(src_layers, dst_layers, src_indices, dst_indices, page_size):
        for source, target in zip(src_layers, dst_layers, strict=True):
            target[dst_indices] = source[src_indices]

    def hash_pages(tokens, length, width, is_bigram, prior, page_size):
        """It must agree with the hashes of SGLang's radix tree, which is in Rust."""
        hashes, step = [], page_size or length
        for start in range(0, length, step):
            page = tokens[start : min(start + step, length)].tolist()
            prior = hashlib.sha256((prior or b"") + array("I", page).tobytes()).digest()
            hashes.append(prior.hex())
        return hashes if page_size else hashes[0]

    native_hash._load_native_hash_module = lambda: SimpleNamespace(get_hash=hash_pages)
    common._cuda_host_register = lambda *_: None
    mha.transfer_kv_direct = copy_pages
    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0  # a test machine may not have 10 GiB to spare


def memory_saver():
    """torch_memory_saver unmaps a tag's memory, so what it held is lost. This one zeroes it."""
    from sglang.srt.utils import torch_memory_saver_adapter as adapter

    def pause(tag):
        from kvbus.integrations.sglang.backend import managers

        (manager,) = managers()
        model = manager.scheduler.tp_worker.model_runner.model
        for tensor in {"kv_cache": manager.bus.pool.kv, "weights": model.parameters()}.get(tag, ()):
            torch.as_tensor(tensor).data.zero_()

    adapter.import_error = None
    adapter.torch_memory_saver = adapter._memory_saver = SimpleNamespace(
        enabled=True,
        pause=pause,
        resume=lambda tag: None,
        region=lambda **_: contextlib.nullcontext(),
        disable=contextlib.nullcontext,
        configure_subprocess=contextlib.nullcontext,
    )


def checkpoint_engine():
    """It takes CUDA handles from a ZMQ address. This one takes a safetensors file instead."""

    def update_weights_from_ipc(context, address, device_id, run, post_hook):
        run(list(load_file(address).items()))

    worker = SimpleNamespace(update_weights_from_ipc=update_weights_from_ipc)
    sys.modules["checkpoint_engine.worker"] = worker
    from sglang.srt.checkpoint_engine import checkpoint_engine_worker as sglangs

    sglangs.SGLangCheckpointEngineWorkerExtensionImpl.get_device_uuid = lambda _: "GPU-0"


def experts():
    """No MoE layer runs on a CPU. So Llama claims one, which sends each token to expert 2 of 4."""
    from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
    from sglang.srt.eplb.expert_location import ModelConfigForExpertLocation
    from sglang.srt.models.llama import LlamaForCausalLM, LlamaModel

    def forward(model, input_ids, *args, forward=LlamaModel.forward, **kwargs):
        recorder = get_global_expert_distribution_recorder()
        with recorder.with_current_layer(0):
            recorder.on_select_experts(torch.full((len(input_ids), 1), 2))
        return forward(model, input_ids, *args, **kwargs)

    shape = ModelConfigForExpertLocation(num_layers=1, num_logical_experts=4)
    LlamaForCausalLM.get_model_config_for_expert_location = lambda config: shape
    LlamaModel.forward = forward
    torch.cpu.is_current_stream_capturing = lambda: False
    torch.cpu.empty_cache = lambda: None
