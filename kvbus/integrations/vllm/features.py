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
    for_loans = for_all
    if not for_loans and not is_plain(groups):
        for_loans = "for a model whose cache has recurrent state, windows or chunks"
    uncached = None if config.cache_config.enable_prefix_caching else "without its prefix cache"
    return {TURNS: for_loans or uncached, MIGRATION: for_loans, RESUME: for_all}
