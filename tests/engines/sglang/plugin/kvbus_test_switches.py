"""An SGLang plugin for tests. Files in the folder TEST_SWITCHES make a running server misbehave.

`stall`: prefill holds back each chunk. `zero`: decode finds zeros where the KV has landed, and
`zero-window` only in the sliding window's pages. `zero-sent`: prefill sends zeros. `busy`: decode's
streams seem to have kernels queued, and the file `asked` appears once kvbus has polled them.

It also steers MLA, LoRA and Mooncake around code that needs a GPU, and mends sliding windows on
the CPU. TEST_STAND_INS names the functions of gpu_stand_ins.py to run.
"""

import functools
import multiprocessing
import os
from pathlib import Path
from types import SimpleNamespace

import gpu_stand_ins
import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

ROOMS = "kvbus.integrations.sglang.rooms"
FIND_ADDRESS = "sglang.srt.debug_utils.dumper._get_local_ip_by_remote"
NATIVE = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"


def register():
    HookRegistry.register(f"{ROOMS}.Sender.send", stall, HookType.BEFORE)
    HookRegistry.register(f"{ROOMS}.Sender.send", zero_sent, HookType.BEFORE)
    HookRegistry.register(f"{ROOMS}.Receiver.send_metadata", note_pages, HookType.BEFORE)
    HookRegistry.register(f"{ROOMS}.Receiver.clear", zero, HookType.BEFORE)
    HookRegistry.register("torch.cpu.Stream.record_event", busy, HookType.AFTER)
    if "TEST_LORA" in os.environ:
        pin_no_memory()
    if "TEST_WINDOW" in os.environ:
        for step in ("extend", "decode"):
            HookRegistry.register(
                f"{NATIVE}._run_sdpa_forward_{step}", find_window, HookType.AROUND
            )
    if "TEST_MLA" in os.environ:
        always_attend_to_latents()
    if os.environ.get("TEST_BACKEND") == "mooncake_tcp":
        pin_no_memory_for_mooncake()
    if "DUMPER_SERVER_PORT" in os.environ:  # it finds its address by a route, and there is none
        HookRegistry.register(FIND_ADDRESS, lambda: "127.0.0.1", HookType.REPLACE)
    if "TEST_FORK" in os.environ:
        fork_subprocesses()
    for name in os.environ.get("TEST_STAND_INS", "").split():
        getattr(gpu_stand_ins, name)()


def fork_subprocesses():
    """SGLang spawns them, and each imports it anew. That is most of the time of a start."""
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None


def pin_no_memory():
    def unpinned(make, *args, pin_memory=False, **kwargs):
        return make(*args, **kwargs)

    torch.Tensor.pin_memory = lambda tensor: tensor
    for name in ("tensor", "zeros", "empty"):
        setattr(torch, name, functools.partial(unpinned, getattr(torch, name)))


def pin_no_memory_for_mooncake():
    """SGLang copies its page lists through pinned memory, which needs a GPU."""
    from sglang.srt.disaggregation.mooncake import MooncakeKVSender

    MooncakeKVSender.supports_host_tensor_indices = False


def always_attend_to_latents():
    """SGLang's other way to prefill an MLA model does not run on its torch_native backend."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    latents = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: latents)


def find_window(attend, backend, query, output, keys, values, token_slots, *args, **kwargs):
    """torch_native writes a window's KV to that pool's slots, but reads it at the full pool's."""
    if kwargs["sliding_window_size"] is not None:
        token_slots = backend.token_to_kv_pool.translate_loc_from_full_to_swa(token_slots)
    return attend(backend, query, output, keys, values, token_slots, *args, **kwargs)


def is_on(switch):
    return Path(os.environ["TEST_SWITCHES"], switch).exists()


def stall(sender, *args, **kwargs):
    from kvbus.integrations.sglang.versions import WAIT_EVENT

    if is_on("stall"):
        setattr(sender, WAIT_EVENT, SimpleNamespace(query=lambda: not is_on("stall")))


def zero_sent(sender, pages, *args, **kwargs):
    if is_on("zero-sent"):
        for layer in sender.kv_mgr.bus.pool.kv:
            layer[pages] = 0


def busy(event, stream):
    def query():
        Path(os.environ["TEST_SWITCHES"], "asked").touch()
        return not is_on("busy")

    return SimpleNamespace(query=query) if is_on("busy") else event


def note_pages(receiver, pages, aux_index, state, **kwargs):
    receiver.pages, receiver.state = pages, state


def zero(receiver):
    if is_on("zero"):
        for layer in receiver.kv_mgr.bus.pool.kv:
            layer[receiver.pages] = 0
    if is_on("zero-window"):
        window = receiver.kv_mgr.scheduler.token_to_kv_pool_allocator.get_kvcache().swa_kv_pool
        for layer in [*window.k_buffer, *window.v_buffer]:
            layer.unflatten(0, (-1, window.page_size))[receiver.state[0]] = 0
