"""What a room's KV is computed from, in words that both engines share.

Prefill refuses a room whose `origin` differs from its own. So two fine-tunes of one model, two
LoRAs of one name, or two prompts of one length never exchange KV.
"""

from __future__ import annotations

import hashlib
import os
from array import array
from collections.abc import Iterable

from kvbus import UsageError, fingerprint

_LONGEST_NAME = 64


def of_room(model: str | None, adapter: str | None, tokens: str) -> dict[str, str]:
    """A room's `origin`, from the three functions below. A model of None is not compared."""
    return {**({"model": model} if model else {}), "adapter": adapter or "none", "prompt": tokens}


def of_model(source: str, served_name: str) -> str:
    """`source` is the folder or hub name that the weights came from. It reads from the disk.

    KVBUS_MODEL_ID takes its place, for two forms of one model that are meant to pair, such as an
    FP8 prefill and a BF16 decode.
    """
    if not (given := os.environ.get("KVBUS_MODEL_ID", "").strip()):
        return of_weights(source, served_name)
    if len(given) > _LONGEST_NAME or not given.isprintable():
        raise UsageError(f"KVBUS_MODEL_ID must be at most {_LONGEST_NAME} printable characters")
    return given


def of_weights(source: str, name: str) -> str:
    """A model's or a LoRA's fingerprint, or its name if this host has no safetensors of it."""
    try:
        return fingerprint(source if os.path.isdir(source) else _downloaded(source))
    except UsageError:
        return f"named {ascii(name)[1:-1][-_LONGEST_NAME:]}"


def of_prompt(token_ids: Iterable[int], *others: bytes) -> str:
    """`others` is whatever else the KV depends on, such as images. A text prompt has none."""
    tokens = array("q", token_ids)
    digest = hashlib.sha256(tokens)
    for other in others:
        digest.update(hashlib.sha256(other).digest())
    return f"{len(tokens)} tokens, {digest.hexdigest()[:32]}"


def _downloaded(hub_name: str) -> str:
    """The folder of a hub model in this host's cache, where the engine has put it."""
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(hub_name, local_files_only=True)
    except (OSError, ValueError):
        raise UsageError(f"{hub_name!r} is not in the hub's cache") from None
