"""Options that come from an argument, else a KVBUS_* variable, else a file, else their default."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from kvbus import limits
from kvbus.errors import UsageError, hint

Parser = Callable[[str, Any], Any]
Self = TypeVar("Self", bound="Options")

_SIZE = re.compile(r"(\d[\d_]{0,20}(?<!_)(?:\.\d+)?) ?(?:([kmgt])(i)?)?b?", re.IGNORECASE)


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
        known = {option.name: option.metadata["parse"] for option in fields(cls)}
        for name in sorted(given.keys() - known.keys()):
            raise UsageError(f"unknown option {name!r}{hint(name, known)}")
        values = {}
        for name, parse in known.items():
            if given.get(name) is not None or (name in given and parse is seconds_or_never):
                values[name] = parse(name, given[name])
            elif written := os.environ.get(variable(name), "").strip():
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


def text(what: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not value:
        raise UsageError(f"{what} must be a non-empty string")  # the value may be a secret
    return str(os.fspath(value))


def urls(what: str, value: Any) -> str:
    many = isinstance(value, list | tuple) and value
    return ",".join(text(what, url) for url in value) if many else text(what, value)


def names(what: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",")]
    if isinstance(value, Mapping) or not isinstance(value, Iterable):
        raise UsageError(f"{what} must be a list of names, not {value!r}")
    return tuple(dict.fromkeys(limits.name(f"a name in {what}", name) for name in value))


def _number(value: Any, kind: Callable[[str], Any]) -> Any:
    """Text as a number. What isn't one is left for the caller's check to name."""
    try:
        return kind(value) if isinstance(value, str) else value
    except ValueError:
        return value


def seconds(what: str, value: Any) -> float:
    return limits.seconds(what, _number(value, float))


def peer_seconds(what: str, value: Any) -> float:
    if not 0.1 <= (span := seconds(what, value)) <= 86400:
        raise UsageError(f"{what} must be from 0.1 to 86400 seconds, not {span:g}")
    return span


def seconds_or_zero(what: str, value: Any) -> float:
    return 0.0 if _number(value, float) == 0 else seconds(what, value)


def interval(what: str, value: Any) -> float:
    span = seconds_or_zero(what, value)
    if span and not 0.05 <= span <= 86400:
        raise UsageError(f"{what} must be 0, or from 0.05 to 86400 seconds, not {span:g}")
    return span


def seconds_or_never(what: str, value: Any) -> float | None:
    never = value is None or (isinstance(value, str) and value.lower() == "none")
    return None if never else seconds(what, value)


def probability(what: str, value: Any) -> float:
    chance = _number(value, float)
    if not isinstance(chance, numbers.Real) or not 0 <= float(chance) <= 1:
        raise UsageError(f"{what} must be a number from 0 to 1, not {value!r}")
    return float(chance)


def switch(what: str, value: Any) -> bool:
    word = str(value).lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise UsageError(f"{what} must be true or false, not {value!r}")
    return word in ("1", "true", "yes", "on")


def count(low: int, high: int | None = None) -> Parser:
    return lambda what, value: limits.integer(what, _number(value, int), low, high)


def size(low: int, high: int) -> Parser:
    """Bytes: a number, or text such as `256MiB`, `256Mi` or `0.5 GB`."""

    def parse(what: str, value: Any) -> int:
        if isinstance(value, str):
            if not (found := _SIZE.fullmatch(value.strip())):
                raise UsageError(f"{what} must be a size such as 256MiB, not {value!r}")
            number, prefix, binary = found.groups("")
            power = " kmgt".index(prefix.lower() or " ")
            value = round(float(number) * (1024 if binary else 1000) ** power)
        return limits.integer(what, value, low, high)

    return parse


def share(what: str, value: Any) -> float:
    """Above 0 and at most 1: a number, or text such as `25%`."""
    percent = isinstance(value, str) and value.strip().endswith("%")
    number = _number(value.strip()[:-1] if percent else value, float)
    whole = 100 if percent else 1
    if isinstance(number, bool) or not (isinstance(number, int | float) and 0 < number <= whole):
        raise UsageError(f"{what} must be above 0 and at most 1 or 100%, not {value!r}")
    return float(number) / whole


def one_of(*choices: str) -> Parser:
    def parse(what: str, value: Any) -> str:
        if (word := str(value).lower()) not in choices:
            raise UsageError(f"{what} must be one of {', '.join(choices)}, not {value!r}")
        return word

    return parse


def nics(what: str, value: Any) -> dict[int | None, tuple[str, ...]]:
    """Names for every rank, or for each GPU: a mapping, or text like `0=a,b;1=c`."""
    if isinstance(value, str) and "=" in value:
        value = dict(part.partition("=")[::2] for part in value.split(";") if part.strip())
    if not isinstance(value, Mapping):
        return {None: names(what, value)}
    return {
        None if gpu is None else count(0)(f"a GPU in {what}", gpu): names(what, listed)
        for gpu, listed in value.items()
    }


def option(default: Any, parse: Parser, meaning: str, *, secret: bool = False) -> Any:
    metadata = {"parse": parse, "meaning": meaning, "secret": secret}
    return field(default=default, repr=parse is not urls and not secret, metadata=metadata)
