"""Every bound on what callers and peers may ask of a rank, and the checks that name them."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Mapping
from typing import Any

from kvbus.errors import UsageError

TOKENS_PER_ROOM = 1 << 24
OPEN_ROOMS = 1 << 17
UNCLAIMED_FAILURES = 1 << 16
PEERS = 4096
RANKS_PER_INSTANCE = 4096
LOOKED_UP_NAMES = 4096
ALIASES = 256
LAYERS = 4096
BUFFERS_PER_POOL = 1 << 14
AUX_BYTES_PER_SLOT = 64 << 20
NAME_BYTES = 256
ORIGIN_KEYS = 16
REASON_CHARS = 2000
MESSAGE_BYTES = 256 << 20
CHANNEL_BACKLOG_BYTES = 1 << 30
COMMAND_BYTES = 32 << 20
WAITING_COMMANDS = 256
REMEMBERED_ROOMS = 4096
REPORTING_RANKS = 1 << 16
ROOM_ID = (1 << 64) - 1


def integer(what: str, value: Any, low: int = 0, high: int | None = None) -> int:
    """`value` as an int in [low, high]. NumPy and torch scalars count; bools and floats don't."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{what} must be an integer, not {value!r}") from None
    if number < low:
        raise UsageError(f"{what} must be at least {low}, not {number}")
    if high is not None and number > high:
        raise UsageError(f"{what} is {number}, over the limit of {high}")
    return number


def seconds(what: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise UsageError(f"{what} must be a positive number of seconds, not {value!r}")
    if math.isinf(value):
        raise UsageError(f"{what} must be finite")
    return float(value)


def name(what: str, value: Any) -> str:
    """Any non-empty text, up to NAME_BYTES."""
    if not isinstance(value, str) or not value:
        raise UsageError(f"{what} must be a non-empty string, not {value!r}")
    try:
        size = len(value.encode())
    except UnicodeEncodeError:
        raise UsageError(f"{what} {value!r} is not valid Unicode") from None
    if size > NAME_BYTES:
        raise UsageError(f"{what} is {size} bytes long, over the limit of {NAME_BYTES}")
    return value


def label(what: str, value: Any) -> str | None:
    """A tag or a version: None, a name, or an integer taken as its digits."""
    if value is None:
        return None
    return name(what, str(value) if isinstance(value, numbers.Integral) else value)


def origin(value: Any) -> dict[str, str]:
    """A room's origin: None, or a few names that each map to a name."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise UsageError(f"origin must map names to names, not be {value!r}")
    integer("the number of keys in origin", len(value), 0, ORIGIN_KEYS)
    return {name("a key of origin", key): name(f"origin[{key!r}]", value[key]) for key in value}
