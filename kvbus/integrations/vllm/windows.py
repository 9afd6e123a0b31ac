"""Keeps vLLM's hybrid manager off by default for a model that has sliding-window layers.

Earlier connectors ran without that manager, so such a model's layers held every token, in one
group. A server that lets go of tokens outside the window can't pair with one of those, and an
upgrade must not split a fleet. `--no-disable-hybrid-kv-cache-manager` turns the manager on.

vLLM asks a connector only whether it can work with the manager, and does not say for which model.
So the default is set just before vLLM would choose its own.
"""

from __future__ import annotations

import functools
import logging
from typing import Any


@functools.cache
def keep_off_by_default() -> None:
    from vllm.config import VllmConfig

    post_init = VllmConfig.__post_init__

    @functools.wraps(post_init)
    def with_default(config: Any) -> None:
        scheduler, transfer = config.scheduler_config, config.kv_transfer_config
        undecided = transfer and scheduler.disable_hybrid_kv_cache_manager is None
        if undecided and names_kvbus(vars(transfer)) and _ran_as_one_group(config):
            scheduler.disable_hybrid_kv_cache_manager = True
            logging.getLogger("vllm.kvbus").info(
                "KVBusConnector keeps every token of sliding-window layers, as its older releases "
                "do. To keep only the window, give prefill and decode "
                "--no-disable-hybrid-kv-cache-manager"
            )
        post_init(config)

    VllmConfig.__post_init__ = with_default


def names_kvbus(transfer: dict[str, Any]) -> bool:
    """Whether these fields of a `KVTransferConfig` choose the connector, alone or among others."""
    if transfer.get("kv_connector") == "MultiConnector":
        children = transfer.get("kv_connector_extra_config", {}).get("connectors", ())
        return any(map(names_kvbus, children))
    return transfer.get("kv_connector") == "KVBusConnector"


def _ran_as_one_group(config: Any) -> bool:
    """Recurrent state, chunked attention and MLA's windows were all refused."""
    model = config.model_config
    if model is None or model.is_hybrid or model.attention_chunk_size:
        return False
    draft = getattr(config.speculative_config, "draft_model_config", None)
    return any(each and not each.use_mla and each.get_sliding_window() for each in (model, draft))
