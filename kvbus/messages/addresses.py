"""Keeps a fleet's addresses out of what its clients read."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Container

# A URL, a host with a port, or a bare IP address.
_ADDRESS = re.compile(
    r"\b[a-z]{2,8}://[^\s'\")]+"
    r"|\[[0-9a-fA-F.]{0,4}:[0-9a-fA-F:.]{1,44}\](?::\d+)?"
    r"|(?<![\w:])(?=[0-9a-f:]{0,37}::|(?:\w{1,4}:){7})[0-9a-f]{0,4}(?::[0-9a-f]{0,4}){2,7}(?!\w)"
    r"|(?<![\w.-])[\w.-]+:(?:\d{2,5}\b|/[\w./-]+)"
    r"|\b\d{1,3}(?:\.\d{1,3}){3}\b"
)


def public_name(name: str) -> str:
    """What clients are told that a server is called. An engine's own name is its address."""
    if not _ADDRESS.search(name):
        return name
    return f"server-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def hide(text: str, names: Container[str], *, others: bool = True) -> str:
    """`text` with these servers under their public names, and with no `others`' addresses."""

    def instead(found: re.Match[str]) -> str:
        if found[0] in names:
            return public_name(found[0])
        return "[address]" if others else found[0]

    return _ADDRESS.sub(instead, text)
