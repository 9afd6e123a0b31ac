"""A service's log: one line a record, on stderr."""

from __future__ import annotations

import json
import logging
from datetime import datetime, timezone
from typing import Any

from kvbus.errors import printable

FIELDS = (
    *("room", "request_id", "traceparent", "rank", "outcome", "code"),
    *("transport", "bytes", "seconds", "status"),
)


def configure(service: str, level: str, form: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(service, as_json=form == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("kvbus").setLevel(level.upper())
    logging.captureWarnings(True)


class _Lines(logging.Formatter):
    """Formats a record as one line, of JSON or of text, with those of FIELDS that it has."""

    def __init__(self, service: str, *, as_json: bool) -> None:
        super().__init__()
        self._service = service
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, timezone.utc)
        head = {
            "time": when.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": record.getMessage(),
        }
        rest: dict[str, Any] = {
            name: value for name in FIELDS if (value := getattr(record, name, None)) is not None
        }
        if "room" in rest:  # many readers of JSON round a 64-bit number
            rest["room"] = str(rest["room"])
        if record.exc_info:
            rest["exception"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(head | rest)
        return printable(" ".join([*head.values(), *(f"{k}={v}" for k, v in rest.items())]))
