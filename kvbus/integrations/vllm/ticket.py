"""What ties a decode request to its prefill: `kv_transfer_params`, and the room's tag."""

from __future__ import annotations

import hashlib
import re
from array import array
from dataclasses import dataclass
from typing import Any

import torch
from vllm.v1.request import Request

from kvbus import UsageError


@dataclass(frozen=True)
class PrefillRoom:
    """Where a prompt's KV waits. The proxy carries it from prefill's answer to decode."""

    prefill: str
    room: int

    def to_params(self) -> dict[str, Any]:
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self.prefill,
            "remote_room": f"{self.room:016x}",  # as a JSON number, some proxies would round it
        }

    @classmethod
    def from_params(cls, params: dict[str, Any]) -> PrefillRoom:
        prefill, room = params.get("remote_engine_id"), params.get("remote_room")
        if not isinstance(prefill, str):
            raise _malformed("remote_engine_id", "a string", prefill)
        if not isinstance(room, str) or not re.fullmatch("[0-9a-f]{16}", room):
            raise _malformed("remote_room", "16 hexadecimal digits", room)
        return cls(prefill, int(room, 16))


def tag_of(request: Request) -> str:
    """Names all that the prompt's KV depends on.

    Decode caches what it loads. So parameters sent with another prompt must fail, or they would
    spoil the answers of later requests too.
    """
    lora = request.lora_request.lora_name if request.lora_request else ""
    media = [(item.identifier, item.mm_position.offset) for item in request.mm_features]
    digest = hashlib.sha256(ascii((lora, request.cache_salt, media)).encode())
    digest.update(array("q", request.prompt_token_ids or ()))
    if request.prompt_embeds is not None:
        digest.update(request.prompt_embeds.contiguous().view(torch.uint8).numpy())
    return f"prompt {digest.hexdigest()[:32]}" + (f" with LoRA {lora!a:.64}" if lora else "")


def _malformed(field: str, wanted: str, found: object) -> UsageError:
    return UsageError(
        f"kv_transfer_params.{field} must be {wanted}, not {found!a:.80}; "
        "pass on what a prefill server with KVBusConnector returned"
    )
