"""The answer to a scrape of /metrics."""

from __future__ import annotations

import gzip
from collections.abc import Callable, Mapping

from prometheus_client.exposition import gzip_accepted

# Takes the request's Accept header, and gives the body and its content type.
Render = Callable[[str], tuple[bytes, str]]


def answer(render: Render, asked: Mapping[str, str]) -> tuple[bytes, dict[str, str]]:
    """The body and the headers for a request with these headers. Call it off the event loop."""
    body, content_type = render(asked.get("Accept", ""))
    headers = {"Content-Type": content_type}
    if gzip_accepted(asked.get("Accept-Encoding", "")):
        # The lines repeat so much that the cheapest level does nearly as well as any.
        return gzip.compress(body, compresslevel=1), headers | {"Content-Encoding": "gzip"}
    return body, headers
