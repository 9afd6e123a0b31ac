"""Converts a Command to an Order for the bus, and an Order's arguments back to a Command."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
import msgspec.inspect

from kvbus.errors import UsageError
from kvbus.messages.commands import Command, name_of
from kvbus.messages.fleet import Order

Kind = TypeVar("Kind", bound=Command)


def order_for(command: Command) -> Order:
    if not isinstance(command, Command):
        raise UsageError(f"expected a kvbus.control.Command, not {command!r}")
    name = name_of(type(command))
    try:
        return Order(name, msgspec.to_builtins(command, builtin_types=[bytes]))
    except TypeError as error:
        raise UsageError(f"{name} can't be sent: {error}") from None


def build(kind: type[Kind], order: Order) -> Kind:
    types = {field.encode_name: field.type for field in msgspec.structs.fields(kind)}
    for name in order.arguments.keys() - types.keys():
        takes = ", ".join(types) or "none"
        raise UsageError(f"{order.command} has no argument {name!r}; it takes {takes}")
    values = order.arguments
    if order.as_text:
        values = {name: _read(str(text), types[name]) for name, text in values.items()}
    try:
        return msgspec.convert(values, kind, strict=not order.as_text)
    except msgspec.ValidationError as error:
        raise UsageError(f"bad arguments for {order.command}: {error}") from None


def _read(text: str, kind: Any) -> Any:
    """Parse command-line text as itself, JSON or a comma list, whichever first fits `kind`.

    If none fits it returns the likeliest, for `build` to refuse.
    """
    for reading in _readings(text):
        with contextlib.suppress(msgspec.ValidationError):
            msgspec.convert(reading, kind, strict=False)
            return reading
    is_list = isinstance(msgspec.inspect.type_info(kind), msgspec.inspect.VarTupleType)
    return text.split(",") if is_list else text


def _readings(text: str) -> Iterator[Any]:
    yield text
    with contextlib.suppress(msgspec.DecodeError):
        yield msgspec.json.decode(text)
    yield text.split(",")
