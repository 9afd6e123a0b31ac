"""Wrappers on SGLang's methods, for what its interface for backends does not hand over.

That is the caches behind the addresses, the request behind a room, and news of other weights.
SGLang's own HookRegistry won't do: it skips a method that any plugin has hooked before.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.disaggregation.decode import DecodePreallocQueue, DecodeTransferQueue
from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

from kvbus.integrations.sglang import recompute
from kvbus.integrations.sglang.backend import Manager, managers
from kvbus.integrations.sglang.rooms import Receiver, Sender


def install() -> None:
    for queue in (PrefillBootstrapQueue, DecodePreallocQueue):
        after(queue, "_init_kv_manager", _start_manager)
    after(PrefillBootstrapQueue, "create_sender", _open_sender)
    after(DecodePreallocQueue, "_create_receiver_and_enqueue", _open_receiver)
    after(DecodePreallocQueue, "_pre_alloc", _note_queued_kernels)
    after(DecodeTransferQueue, "_commit_transfer_to_req", _keep_cached_tokens)
    after(LoRAManager, "load_lora_adapter", _note_adapter)
    after(LoRAManager, "load_lora_adapter_from_tensors", _note_adapter)
    after(WeightUpdater, "update_weights_from_disk", _note_folder)


def after(owner: Any, method: str, hook: Callable[..., None]) -> None:
    """Have `hook(result, self, *args, **kwargs)` called each time that the method has returned."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        hook(result, *args, **kwargs)
        return result

    setattr(owner, method, hooked)


def _start_manager(manager: Any, queue: Any) -> None:
    if isinstance(manager, Manager):
        manager.start(queue)


def _open_sender(_: Any, queue: Any, req: Any, num_kv_heads: int) -> None:
    if isinstance(req.disagg_kv_sender, Sender):  # warm-up gets SGLang's fake one
        req.disagg_kv_sender.open(req, req.origin_input_ids)


def _open_receiver(entry: Any, queue: Any, req: Any, is_rebootstrap: bool = False) -> None:
    receiver = entry.kv_receiver
    if not isinstance(receiver, Receiver):
        return
    token_ids = req.origin_input_ids
    if is_rebootstrap:  # a retracted request, which prefill is to compute again
        req.bootstrap_room = recompute.next_room(req.bootstrap_room)
        token_ids = req.build_rebootstrap_payload()["input_ids"]
    if earlier := getattr(req, "kvbus_receiver", None):
        receiver.prefill_port = earlier.prefill_port
    req.kvbus_receiver = receiver
    receiver.open(req, token_ids)


def _note_queued_kernels(_: Any, queue: Any, req: Any, *args: Any, **kwargs: Any) -> None:
    if receiver := getattr(req, "kvbus_receiver", None):
        receiver.note_queued_kernels()


def _keep_cached_tokens(_: None, queue: Any, decode_req: Any) -> None:
    """Leave it at prefill's count. SGLang would add decode's own hits, which prefill computed."""
    req = decode_req.req
    if hasattr(req, "kvbus_receiver"):
        req.already_computed = max(req.already_computed, len(req.origin_input_ids))


def _note_adapter(
    result: Any,
    loras: Any,
    lora_ref: Any,
    tensors: Any = None,
    config_dict: Any = None,
    added_tokens_config: Any = None,
) -> None:
    if result.success:
        for manager in managers():
            manager.origins.load_adapter(lora_ref, tensors, config_dict)


def _note_folder(
    result: tuple[bool, str],
    updater: Any,
    model_path: str,
    load_format: str,
    weight_name_filter: Any = None,
    recapture_cuda_graph: bool = False,
) -> None:
    """Each runner has an updater, a draft's too. With a filter, it only moves experts about."""
    loaded, _ = result
    for manager in managers():
        target = manager.scheduler.tp_worker.model_runner
        if loaded and updater is target.weight_updater and weight_name_filter is None:
            manager.origins.load_model(model_path)
