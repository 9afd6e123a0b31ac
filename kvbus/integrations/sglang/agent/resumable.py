"""Which requests another server can go on with, when it has the answer so far as more prompt.

Whatever else depends on where the answer began would start again: a penalty, a grammar, log-probs.
So the fields that are safe are listed, and one that a later SGLang adds is taken for unsafe.
"""

from __future__ import annotations

import functools
from typing import Any

import msgspec
from sglang.srt.runtime_context import get_serving

# SGLang sends no token while the text may be the start of a stop string, so none is cut in two.
_SAFE_SAMPLING = """
    max_new_tokens min_new_tokens temperature top_p top_k min_p sampling_seed logit_bias ignore_eos
    stop_token_ids stop_strs stop_str_max_len no_stop_trim skip_special_tokens
    spaces_between_special_tokens stream_interval is_normalized
"""
_SAFE_REQUEST = """
    rid http_worker_ipc input_text input_ids sampling_params stream logprob_start_len lora_id
    lora_name bootstrap_host bootstrap_port bootstrap_room routed_dp_rank disagg_prefill_dp_rank
    routing_key session_id priority extra_key cache_salt require_reasoning no_logs time_stats
"""


def obstacle(tokenized: Any) -> str | None:
    """What keeps one of SGLang's tokenized requests from being resumed, or None."""
    if get_serving().enable_strict_thinking:  # which gives each request a grammar
        return "--enable-strict-thinking"
    for fields, safe in ((tokenized, _SAFE_REQUEST), (tokenized.sampling_params, _SAFE_SAMPLING)):
        for name, default in _others(fields.__class__, safe):
            if (value := getattr(fields, name)) and value != default:
                return f"`{name}`"
    return None


@functools.cache
def _others(kind: type[msgspec.Struct], safe: str) -> list[tuple[str, object]]:
    """The name and the default of each field that is not safe."""
    names, defaults = kind.__struct_fields__, getattr(kind, "__struct_defaults__", ())
    known = dict(zip(reversed(names), reversed(defaults), strict=False))
    return [(name, known.get(name)) for name in names if name not in safe.split()]
