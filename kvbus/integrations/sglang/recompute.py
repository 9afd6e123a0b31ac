"""Has prefill compute a retracted request again, when decode kept no copy of its KV.

That happens after a pause for new weights, and whenever DeepSeek-V4 runs out of pages. As with
SGLang's own backends, one decode rank posts the tokens so far to prefill's `/generate`.
"""

from __future__ import annotations

import hashlib
import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sglang.srt.utils.network import NetworkAddress

_AT_ONCE = 64
_SHOWN_BYTES = 200


def next_room(room: int) -> int:
    """A new id, since prefill may not yet have let go of the last. Every rank gets the same."""
    digest = hashlib.sha256(str(room).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1 or 1


class Recomputer:
    """Posts to prefill on threads of its own, so that the scheduler never waits."""

    def __init__(self, timeout_s: float | None) -> None:
        self._timeout_s = timeout_s
        self._threads = ThreadPoolExecutor(_AT_ONCE, "kvbus-recompute")

    def submit(self, body: dict[str, Any], port: int, fail: Callable[[str], None]) -> None:
        """`port` is prefill's HTTP port, or 0 if it did not say."""
        if not port:
            fail("prefill can't recompute a retracted request, because its kvbus is too old")
            return
        url = f"{NetworkAddress(body['bootstrap_host'], port).to_url()}/generate"
        # Prefill refuses a request id that it still holds.
        body = {**body, "rid": f"{body['rid']}-{body['bootstrap_room']}"}
        self._threads.submit(self._post, url, body, fail)

    def _post(self, url: str, body: dict[str, Any], fail: Callable[[str], None]) -> None:
        headers = {"Content-Type": "application/json"}
        try:
            request = urllib.request.Request(url, json.dumps(body).encode(), headers)
            urllib.request.urlopen(request, timeout=self._timeout_s).close()
            return
        except urllib.error.HTTPError as error:
            trouble = f"{error}, {error.read(_SHOWN_BYTES).decode(errors='replace')}"
        except (OSError, ValueError, http.client.HTTPException) as error:
            trouble = f"{url}: {error}"
        fail(f"prefill did not recompute a retracted request: {trouble}")
