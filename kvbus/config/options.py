"""Options that come from an argument, else a KVBUS_* variable, else a file, else their default."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from kvbus import limits
from kvbus.errors import UsageError, hint

Parser = Callable[[str, Any], Any]
Self = TypeVar("Self", bound="Options")

_DECIMAL = r"(?:\d{1,20}(?:_\d{1,20}){0,7}(?:\.\d+)?|\.\d+)"
_SIZE = re.compile(rf"({_DECIMAL}(?:e\+?\d\d?)?)\s*(?:([kmgt])(i)?)?(?:b|bytes?)?", re.IGNORECASE)
_DURATION_TERM = re.compile(rf"({_DECIMAL})\s*([^\W\d_]+)\s*")
_UNIT_SECONDS = {
    spelling: unit_s
    for unit_s, spellings in {
        1e-6: "us µs μs microsecond microseconds",  # the micro sign, and Greek mu
        1e-3: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}

# Kubernetes gives each pod these variables for every Service in its namespace. A Service named
# kvbus-http sets KVBUS_HTTP_PORT=tcp://10.0.0.1:80, KVBUS_HTTP_SERVICE_HOST and more.
_SERVICE_LINK = re.compile(
    r"\w+_PORT=(tcp|udp|sctp)://.*"
    r"|\w+_SERVICE_(HOST|PORT(_\w+)?)=.*"
    r"|\w+_PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?=.*"
)


class Stored(NamedTuple):
    """A value from a file, and the words that say where it stands."""

    where: str
    value: Any


@dataclass(frozen=True, kw_only=True)
class Options:
    """A dataclass whose fields are all made by `option`."""

    @classmethod
    def resolve(
        cls: type[Self], given: Mapping[str, Any], stored: Mapping[str, Stored] | None = None
    ) -> Self:
        """Each option from `given`, else its variable, else `stored`. Raises UsageError."""
        known = {option.name: option.metadata["parse"] for option in fields(cls)}
        for name in sorted(given.keys() - known.keys()):
            raise UsageError(f"unknown option {name!r}{hint(name, known)}")
        values = {}
        for name, parse in known.items():
            if given.get(name) is not None or (name in given and parse is seconds_or_never):
                values[name] = parse(name, given[name])
            elif written := from_environment(name):
                values[name] = parse(variable(name), written)
            elif stored and name in stored:
                values[name] = parse(*stored[name])
        return cls(**values)

    @classmethod
    def parse(cls, name: str, value: Any) -> Any:
        return cls.__dataclass_fields__[name].metadata["parse"](name, value)

    def shown(self) -> dict[str, Any]:
        """Every value that can't hold a secret."""
        return {option.name: getattr(self, option.name) for option in fields(self) if option.repr}


def variable(option: str) -> str:
    return f"KVBUS_{option.upper()}"


def from_environment(option: str) -> str:
    """The text of an option's variable. Empty if it is unset, or was set by Kubernetes."""
    name = variable(option)
    return "" if is_service_link(name) else os.environ.get(name, "").strip()


def is_service_link(name: str) -> bool:
    """Whether Kubernetes set this variable, for a Service whose name starts with kvbus."""
    return bool(_SERVICE_LINK.fullmatch(f"{name}={os.environ.get(name, '')}"))


def text(what: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not value:
        raise UsageError(f"{what} must be a non-empty string")  # the value may be a secret
    return str(os.fspath(value))


def word(what: str, value: Any) -> str:
    """Text in which spaces at either end mean nothing, such as a host."""
    return text(what, value.strip() if isinstance(value, str) else value)


def urls(what: str, value: Any) -> str:
    """Text or a list, as one text. `Access.parse` splits it, since a password may hold a comma."""
    if isinstance(value, list | tuple):
        value = ",".join(text(what, url) for url in value if url != "")
    return text(what, value)


def names(what: str, value: Any) -> tuple[str, ...]:
    """A list, or text joined by commas. Empty entries and repeats are dropped."""
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",")]
    if isinstance(value, Mapping) or not isinstance(value, Iterable):
        raise UsageError(f"{what} must be a list of names, not {value!r}")
    listed = (limits.name(f"a name in {what}", name) for name in value if name != "")
    return tuple(dict.fromkeys(listed))


def words(what: str, value: Any) -> tuple[str, ...]:
    """Like `names`, for names that never hold a space or a comma, so that either parts them."""
    entries = value.split() if isinstance(value, str) else names(what, value)
    return names(what, ",".join(part for entry in entries for part in entry.split()))


def _number(value: Any, kind: Callable[[str], Any]) -> Any:
    """Text as a number. What isn't one is left for the caller's check to name."""
    try:
        return kind(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _whole(value: Any) -> Any:
    """A whole number, also if written as `8.0` or `1e6`. Anything else is left as it is."""
    number = _number(_number(value, int), float)
    if isinstance(number, float):
        return int(number) if number.is_integer() else value
    return number


def _duration(value: Any) -> Any:
    """Seconds from a number, a timedelta, or text such as `1m30s`. Else the value as it is."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if not isinstance(value := _number(value, float), str):
        return value
    written = value.strip().lower()
    terms = _DURATION_TERM.findall(written)
    if (
        not terms
        or _DURATION_TERM.sub("", written)
        or any(u not in _UNIT_SECONDS for _, u in terms)
    ):
        return value
    return round(sum(float(number) * _UNIT_SECONDS[unit] for number, unit in terms), 9)


def seconds(what: str, value: Any) -> float:
    """A positive duration: a number of seconds, or text such as `500ms`, `2m` or `1m30s`."""
    if isinstance(span := _duration(value), str):
        raise UsageError(
            f"{what} must be a positive number of seconds, or a duration such as 500ms or 1m30s, "
            f"not {value!r}"
        )
    return limits.seconds(what, span)


def peer_seconds(what: str, value: Any) -> float:
    if not 0.1 <= (span := seconds(what, value)) <= 86400:
        raise UsageError(f"{what} must be from 0.1 to 86400 seconds, not {span:g}")
    return span


def seconds_or_zero(what: str, value: Any) -> float:
    return 0.0 if _duration(value) == 0 else seconds(what, value)


def interval(what: str, value: Any) -> float:
    span = seconds_or_zero(what, value)
    if span and not 0.05 <= span <= 86400:
        raise UsageError(f"{what} must be 0, or from 0.05 to 86400 seconds, not {span:g}")
    return span


def seconds_or_never(what: str, value: Any) -> float | None:
    never = value is None or str(value).strip().lower() in ("none", "never", "null")
    return None if never else seconds(what, value)


def _fraction(value: Any) -> Any:
    """A number, or text such as `0.25` or `25%`. Anything else is left as it is."""
    if isinstance(value, str) and value.strip().endswith("%"):
        percent = _number(value.strip()[:-1], float)
        return percent / 100 if isinstance(percent, float) else value
    return _number(value, float)


def probability(what: str, value: Any) -> float:
    chance = _fraction(value)
    if not isinstance(chance, numbers.Real) or not 0 <= float(chance) <= 1:
        raise UsageError(f"{what} must be a number from 0 to 1, not {value!r}")
    return float(chance)


def switch(what: str, value: Any) -> bool:
    written = str(value).strip().lower()
    if written in ("1", "true", "t", "yes", "y", "on"):
        return True
    if written in ("0", "false", "f", "no", "n", "off"):
        return False
    raise UsageError(f"{what} must be true or false, not {value!r}")


def count(low: int, high: int | None = None) -> Parser:
    return lambda what, value: limits.integer(what, _whole(value), low, high)


def size(low: int, high: int) -> Parser:
    """Bytes: a number, or text such as `256MiB`, `256Mi` or `0.5 GB`."""

    def parse(what: str, value: Any) -> int:
        if isinstance(value, str):
            if not (found := _SIZE.fullmatch(value.strip())):
                raise UsageError(f"{what} must be a size such as 256MiB, not {value!r}")
            number, prefix, binary = found.groups("")
            power = " kmgt".index(prefix.lower() or " ")
            value = round(float(number) * (1024 if binary else 1000) ** power)
        return limits.integer(what, _whole(value), low, high)

    return parse


def share(what: str, value: Any) -> float:
    """Above 0 and at most 1: a number, or text such as `25%`."""
    number = _fraction(value)
    if isinstance(number, bool) or not (isinstance(number, int | float) and 0 < number <= 1):
        raise UsageError(f"{what} must be above 0 and at most 1 or 100%, not {value!r}")
    return float(number)


def one_of(*choices: str) -> Parser:
    def parse(what: str, value: Any) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            raise UsageError(f"{what} must be one of {', '.join(choices)}, not {value!r}")
        return choice

    return parse


def nics(what: str, value: Any) -> dict[int | None, tuple[str, ...]]:
    """Names for every rank, or for each GPU: a mapping, or text like `0=a,b;1=c`."""
    if isinstance(value, str) and "=" in value:
        # Each GPU's list runs up to the next `GPU=`, whatever parts them.
        before, *rest = re.split(r"([^\s,;=]+)\s*=", value)
        gpus, lists = rest[::2], [listed.replace(";", ",") for listed in rest[1::2]]
        if before.strip(",; ") or len(set(gpus)) < len(gpus) or "=" in "".join(lists):
            raise UsageError(f"{what} must name each GPU once, as in 0=a,b;1=c, not {value!r}")
        value = dict(zip(gpus, lists, strict=True))
    if not isinstance(value, Mapping):
        return {None: words(what, value)}
    return {
        None if gpu is None else count(0)(f"a GPU in {what}", gpu): words(what, listed)
        for gpu, listed in value.items()
    }


def option(default: Any, parse: Parser, meaning: str, *, secret: bool = False) -> Any:
    """A field of an `Options`. `meaning` is its help text; a secret gets no flag and no repr."""
    metadata = {"parse": parse, "meaning": meaning, "secret": secret}
    return field(default=default, repr=parse is not urls and not secret, metadata=metadata)
