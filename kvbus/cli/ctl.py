"""`kvbus ctl`."""

from __future__ import annotations

import dataclasses
import json
from typing import Annotated, Any, get_origin, get_type_hints

import msgspec
import typer

from kvbus import control, limits
from kvbus.cli.common import Config, Json, connect, duration_flag, print_json, with_flags
from kvbus.config import options as parse
from kvbus.config.settings import BusSettings
from kvbus.errors import KVBusError, UsageError, printable
from kvbus.messages import commands
from kvbus.messages.fleet import Order

KNOWN = {
    commands.name_of(kind): kind
    for kind in (*commands.BUILT_IN, *commands.FOR_SERVERS)
    if kind not in (commands.Glance, commands.Why)
}


def _usage(name: str, kind: type[commands.Command]) -> str:
    fields = [field for field in kind.__struct_fields__ if field != "tensors"]
    return f"{' '.join([name, *(f'{field}=' for field in fields)])}: {kind.__doc__}"


COMMANDS = "\n\n".join(_usage(name, kind) for name, kind in KNOWN.items())


@with_flags(BusSettings)
def ctl(
    *,
    instance: Annotated[
        str | None,
        typer.Argument(help="Its name, as `kvbus ps` shows it. None with --all or --role."),
    ] = None,
    command: Annotated[
        str | None, typer.Argument(help="One of those below, or the engine's own.")
    ] = None,
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[NAME=VALUE]...")] = None,
    to_all: Annotated[bool, typer.Option("--all", help="Send it to every instance.")] = False,
    role: Annotated[
        str | None, typer.Option(help="Send it to every instance that serves this role.")
    ] = None,
    timeout: Annotated[
        float, duration_flag("--timeout", "Seconds that an instance may take.")
    ] = 30.0,
    as_json: Json = False,
    config: Config = None,
    options: dict[str, Any],
) -> None:
    """Send a command to an instance, or to all. It fails unless every rank succeeds."""
    if role is not None:
        to_all, role = True, parse.one_of("prefill", "decode", "both")("--role", role)
    words = [word for word in (instance, command, *(arguments or ())) if word is not None]
    if len(words) < (1 if to_all else 2):
        raise UsageError("ctl takes an instance and a command, or --all or --role and a command")
    if to_all and instance not in KNOWN and command in KNOWN:
        raise UsageError(f"give either the instance {instance!r}, or --all or --role")
    order = order_for(*(words if to_all else words[1:]))
    with connect(options, config) as client:
        if to_all:
            result = client._submit_all(role, order, timeout).result()
        else:
            result = client._submit(words[0], order, timeout, changes=True).result()
    replies = [_readable(order.command, reply) for reply in result.replies]
    if as_json:
        print_json({**dataclasses.asdict(result), "replies": replies})
    else:
        for reply in replies:
            if reply.value is not None:
                typer.echo(f"{reply.rank}:\n{_text(order.command, reply.value)}")
        if result.ok and result.message:
            typer.echo(result.message)
    if not result.ok:
        raise KVBusError(result.message)


def order_for(command: str, *arguments: str) -> Order:
    """From the words as typed. Whoever runs the order reads each value by its declared type."""
    if (spelt := command.replace("_", "-")) in KNOWN:
        command = spelt
    typed = {name: _plain(command, name, text) for name, text in _split(arguments).items()}
    return Order(limits.name("command", command), typed, as_text=True)


def _split(arguments: tuple[str, ...]) -> dict[str, str]:
    values: dict[str, str] = {}
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not equals or argument.encode(errors="replace").decode() != argument:
            raise UsageError(f"an argument must be NAME=VALUE in UTF-8, not {argument!r}")
        if values.setdefault(name := name.replace("-", "_"), text) != text:
            raise UsageError(f"argument {name!r} is given twice")
    return values


def _plain(command: str, name: str, text: str) -> str:
    """A built-in command's argument as ranks of any release read it: `2m` becomes `120.0`."""
    kind = get_type_hints(KNOWN[command]).get(name) if command in KNOWN else None
    if kind is None:
        return text
    if name == "seconds" or name.endswith(("_timeout", "_interval")):
        return str(parse.seconds_or_zero(name, text))
    if name == "failure_probability":
        return str(parse.probability(name, text))
    if kind in (bool, bool | None):
        return json.dumps(parse.switch(name, text))
    if get_origin(kind) is dict and not text.lstrip().startswith("{"):
        raise UsageError(f"""{name} must be JSON, as in {name}='{{"key": 1}}', not {text!r}""")
    if get_origin(kind) is tuple and not text.lstrip().startswith("["):
        return json.dumps([entry.strip() for entry in text.split(",") if entry.strip()])
    return text


def _readable(command: str, reply: control.Reply) -> control.Reply:
    if command == "get-weight" and reply.ok:
        return dataclasses.replace(reply, value=reply.value_as(control.Tensor).numpy().tolist())
    return reply


def _text(command: str, value: Any) -> str:
    if command == "stop-profile" and isinstance(value, dict):
        return "\n".join(printable(f"{stack} {count}") for stack, count in value.items())
    return json.dumps(msgspec.to_builtins(value, str_keys=True), indent=2)
