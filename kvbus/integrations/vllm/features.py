"""What a server can do beyond a hand-off, by the names that it announces to gateways."""

from __future__ import annotations

from vllm.config import VllmConfig

from kvbus.integrations.vllm import needs_reuse
from kvbus.integrations.vllm.config import log, role_of
from kvbus.integrations.vllm.groups import Group, is_plain

TURNS, MIGRATION, RESUME = "turns", "migration", "resume"


def obstacles(config: VllmConfig, groups: list[Group]) -> dict[str, str | None]:
    """Why each feature is off, or None. A reason completes "vLLM has no ..."."""
    for_all = None
    if role_of(config) != "both":
        for_all = f"with kv_role={config.kv_transfer_config.kv_role!r}, only with 'kv_both'"
    elif lacking := needs_reuse.lacking():
        for_all = f"in {lacking}"
        log.warning("there are no later turns, migration or resuming %s", for_all)
    elif setting := _follows_each_token(config):
        for_all = f"with {setting}, which needs every token computed on one server"
    for_loans = for_all
    if not for_loans and not is_plain(groups):
        for_loans = "for a model whose cache has recurrent state, windows or chunks"
    if not for_loans and getattr(config.kv_transfer_config, "enable_kv_checksum", False):
        for_loans = "with enable_kv_checksum, since vLLM sums only a hand-off's blocks"
    uncached = None if config.cache_config.enable_prefix_caching else "without its prefix cache"
    return {TURNS: for_loans or uncached, MIGRATION: for_loans, RESUME: for_all}


def _follows_each_token(config: VllmConfig) -> str | None:
    """A setting with which the engine records, or marks, the tokens that it computes."""
    settings = {
        "--enable-return-routed-experts": config.aux_output_config.enable_return_routed_experts,
        "--return-sampling-mask": config.model_config.return_sampling_mask,
        "--watermark-config": config.watermark_config,
    }
    return next((name for name, value in settings.items() if value), None)
