"""What ties a decode request to its prefill: `kv_transfer_params`, and the prompt's digests."""

from __future__ import annotations

import hashlib
import re
from array import array
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm.v1.request import Request

from kvbus import UsageError
from kvbus.integrations import origin

HANDOFF, RETURN, MIGRATION = "handoff", "return", "migration"


@dataclass(frozen=True)
class PrefillRoom:
    """Where a prompt's KV waits. The proxy carries it from prefill's answer to decode.

    For a return or a migration, `prefill` is the server that lends the KV, and the room has only
    the prompt's first `num_tokens`.
    """

    prefill: str
    room: int
    engine: str = "vllm"
    kind: str = HANDOFF
    num_tokens: int | None = None

    def to_params(self) -> dict[str, Any]:
        lent = {"remote_kind": self.kind, "remote_num_tokens": self.num_tokens}
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self.prefill,
            "remote_room": f"{self.room:016x}",  # as a JSON number, some proxies would round it
            **({} if self.kind == HANDOFF else lent),
        }

    @classmethod
    def from_params(cls, params: dict[str, Any]) -> PrefillRoom:
        prefill, room = params.get("remote_engine_id"), params.get("remote_room")
        if not isinstance(prefill, str):
            raise _malformed("remote_engine_id", "a string", prefill)
        if not isinstance(room, str) or not re.fullmatch("[0-9a-f]{16}", room):
            raise _malformed("remote_room", "16 hexadecimal digits", room)
        if (engine := params.get("remote_engine") or "vllm") not in ("vllm", "sglang"):
            raise _malformed("remote_engine", "vllm or sglang", engine)
        if (kind := params.get("remote_kind") or HANDOFF) == HANDOFF:
            return cls(prefill, int(room, 16), engine)
        if kind not in (RETURN, MIGRATION):
            raise _malformed("remote_kind", f"{HANDOFF}, {RETURN} or {MIGRATION}", kind)
        if type(count := params.get("remote_num_tokens")) is not int or count < 1:
            raise _malformed("remote_num_tokens", "a positive integer", count)
        return cls(prefill, int(room, 16), engine, kind, count)


class Lora(NamedTuple):
    """A LoRA as one server knows it. Only its workers know what it holds."""

    name: str
    number: int
    path: str

    @classmethod
    def of(cls, request: Any) -> Lora:
        return cls(request.lora_name, request.lora_int_id, request.lora_path)


@dataclass(frozen=True)
class Prompt:
    """All of a request that its KV depends on.

    Decode caches what it loads. So parameters sent with another prompt must fail, or they would
    spoil the answers of later requests too. `digest` goes in the room's origin, which SGLang
    shares. `tag` says nearly the same, and is all that an older connector checks.
    """

    tag: str
    digest: str
    lora: Lora | None

    @classmethod
    def of(cls, request: Request, num_tokens: int | None = None) -> Prompt:
        """With `num_tokens`, it stands for so many of the prompt's and the answer's tokens."""
        lora = Lora.of(request.lora_request) if request.lora_request else None
        ids = request.prompt_token_ids if num_tokens is None else request.all_token_ids[:num_tokens]
        tokens, salt = array("q", ids or ()), request.cache_salt
        media = [(item.identifier, item.mm_position.offset) for item in request.mm_features]
        others = [ascii((salt, media)).encode()] if salt or media else []
        tag = hashlib.sha256(ascii((lora.name if lora else "", salt, media)).encode())
        tag.update(tokens)
        if request.prompt_embeds is not None:
            others.append(request.prompt_embeds.contiguous().view(torch.uint8).numpy())
            tag.update(others[-1])
        with_lora = f" with LoRA {lora.name!a:.64}" if lora and lora.name else ""
        digest = origin.of_prompt(tokens, *others)
        return cls(f"prompt {tag.hexdigest()[:32]}{with_lora}", digest, lora)


def _malformed(field: str, wanted: str, found: object) -> UsageError:
    return UsageError(
        f"kv_transfer_params.{field} must be {wanted}, not {found!a:.80}; "
        "pass on what a prefill server with KVBusConnector returned"
    )
