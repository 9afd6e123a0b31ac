"""merge.py MERGED TRACE...: joins ranks' gzipped Chrome traces into one, on a common clock."""

from __future__ import annotations

import gzip
import json
import sys
from pathlib import Path


def merge(merged: str, files: list[str]) -> None:
    events, start_ns = [], None
    for file in files:
        trace = json.loads(gzip.decompress(Path(file).read_bytes()))
        base_ns = trace.get("baseTimeNanoseconds", 0)
        start_ns = base_ns if start_ns is None else start_ns
        rank = Path(file).name.rsplit(".", 5)[0]  # less torch's time stamp and the suffixes
        for event in trace["traceEvents"]:
            event["pid"] = f"{rank} {event.get('pid')}"
            if "ts" in event:
                event["ts"] += (base_ns - start_ns) / 1000
            if "id" in event:  # of an arrow, which must not end in another rank
                event["id"] = f"{rank} {event['id']}"
            events.append(event)
    Path(merged).write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode(), 1))


if __name__ == "__main__":
    merge(sys.argv[1], sys.argv[2:])
