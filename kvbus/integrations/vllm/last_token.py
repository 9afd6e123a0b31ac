"""A prompt's last token, which a model with several kinds of cache leaves to decode.

Decode always runs the last token itself, to get its logits. With plain attention it can run it
again. But a recurrent state can't be rewound, and a window may have let go of a block that the
token reads. So prefill stops one token short, and its own one output means nothing.
"""

from __future__ import annotations

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from kvbus.integrations.vllm import versions


def can_leave(request: Request) -> bool:
    """If not, nothing moves and decode computes the whole prompt. Both sides reach one answer."""
    total = request.num_prompt_tokens
    media = (item.mm_position for item in request.mm_features)
    ends_in_media = any(place.offset + place.length >= total for place in media)
    return total > 1 and not ends_in_media and versions.reads_cached_kv(request)


def cut_off(request: Request, config: VllmConfig, plan: KVCacheConfig) -> None:
    """Shortens a request that vLLM has not yet scheduled, and ends it at its first output."""
    for field in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
        if (each_token := getattr(request, field)) is not None:
            setattr(request, field, each_token[:-1])
    del request._all_token_ids[-1]
    request.num_prompt_tokens -= 1
    request.max_tokens = 1
    versions.forget_stale_hashes(request, config, plan)
