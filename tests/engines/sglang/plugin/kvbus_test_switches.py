"""An SGLang plugin for tests. Files in the folder TEST_SWITCHES make a running server misbehave.

`stall`: prefill holds back each chunk. `zero`: decode finds zeros where the KV has landed.
It also steers MLA and Mooncake around code that needs a GPU.
"""

import os
from pathlib import Path

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

ROOMS = "kvbus.integrations.sglang.rooms"


def register():
    HookRegistry.register(f"{ROOMS}.Sender.send", stall, HookType.BEFORE)
    HookRegistry.register(f"{ROOMS}.Receiver.send_metadata", note_pages, HookType.BEFORE)
    HookRegistry.register(f"{ROOMS}.Receiver.clear", zero, HookType.BEFORE)
    if "TEST_MLA" in os.environ:
        always_attend_to_latents()
    if os.environ.get("TEST_BACKEND") == "mooncake_tcp":
        pin_no_memory_for_mooncake()


def pin_no_memory_for_mooncake():
    """SGLang copies its page lists through pinned memory, which needs a GPU."""
    from sglang.srt.disaggregation.mooncake import MooncakeKVSender

    MooncakeKVSender.supports_host_tensor_indices = False


def always_attend_to_latents():
    """SGLang's other way to prefill an MLA model does not run on its torch_native backend."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    latents = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: latents)


def is_on(switch):
    return Path(os.environ["TEST_SWITCHES"], switch).exists()


def stall(sender, *args, **kwargs):
    if is_on("stall"):
        from kvbus.integrations.sglang.versions import WAIT_EVENT

        setattr(sender, WAIT_EVENT, lambda: not is_on("stall"))


def note_pages(receiver, pages, *args, **kwargs):
    receiver.pages = pages


def zero(receiver):
    if is_on("zero"):
        for layer in receiver.kv_mgr.bus.pool.kv:
            layer[receiver.pages] = 0
