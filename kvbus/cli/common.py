"""What commands share: the manager's flags, a bus to run on, and the terminal."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import typer
from rich.console import Console

from kvbus import control
from kvbus.config.options import Options, from_environment, seconds
from kvbus.config.settings import BusSettings, Settings
from kvbus.manager import startup
from kvbus.services.serving import config_file
from kvbus.tools.local import nats_binary
from kvbus.tools.local.nats_server import NatsServer
from kvbus.transport import registry

Command = Callable[..., None]
Kind = TypeVar("Kind", bound=Options)

# Users' text is never read as markup.
out = Console(markup=False, highlight=False, emoji=False)
notes = Console(markup=False, highlight=False, emoji=False, stderr=True)

Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]
Config = Annotated[
    str | None, typer.Option(envvar="KVBUS_CONFIG", help="A TOML file with any of these options.")
]
NatsServerPath = Annotated[
    str | None,
    typer.Option(help=f"The nats-server to start if there is no --nats. Or {nats_binary.SETTING}."),
]


def duration_flag(name: str, meaning: str) -> Any:
    """A flag for a float of seconds, which also takes `500ms` or `2m`."""
    return typer.Option(
        name, help=meaning, metavar="DURATION", parser=functools.partial(seconds, name)
    )


def with_flags(kind: type[Options], without: Container[str] = ()) -> Callable[[Command], Command]:
    """Give a command a flag for each of these options, gathered into its `options` argument.

    Secrets have no flag, because anyone on the host can read a command line.
    """
    flags = [
        option
        for option in dataclasses.fields(kind)
        if not option.metadata["secret"] and option.name not in without
    ]
    flags.sort(key=lambda flag: _panel(flag.name))

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {flag.name: arguments.pop(flag.name) for flag in flags}
            command(**arguments, options={k: text for k, text in given.items() if text is not None})

        own = inspect.signature(command, eval_str=True).parameters
        parameters = [own[name] for name in own if name != "options"] + [*map(_parameter, flags)]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _panel(name: str) -> tuple[int, str]:
    if name in BusSettings.__dataclass_fields__:
        return 1, "Bus"
    return (2, "Manager") if name in Settings.__dataclass_fields__ else (0, "Service")


def _parameter(flag: dataclasses.Field[Any]) -> inspect.Parameter:
    names = ["--transport"] * (flag.name == "transports") + [f"--{flag.name.replace('_', '-')}"]
    default = "" if flag.default in (None, ()) else f" Default: {flag.default}."
    panel = f"{_panel(flag.name)[1]} options (also KVBUS_*)"
    option = typer.Option(*names, help=flag.metadata["meaning"] + default, rich_help_panel=panel)
    return inspect.Parameter(
        flag.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[str | None, option],
    )


def resolve(
    kind: type[Kind], options: dict[str, Any], config: str | None, service: str | None = None
) -> Kind:
    return kind.resolve(options, config_file.read(config, service) if config else None)


def is_set(name: str, options: dict[str, Any], config: str | None = None) -> bool:
    stored = config_file.read(config, None) if config else {}
    return name in options or name in stored or bool(from_environment(name))


def connect(options: dict[str, Any], config: str | None) -> control.Client:
    return control.Client(**vars(resolve(BusSettings, options, config)))


def print_json(value: object) -> None:
    """On one line, and in ASCII, so that no text from outside can drive the terminal."""
    typer.echo(json.dumps(msgspec.to_builtins(value, str_keys=True)))


def checked(options: dict[str, Any]) -> Settings:
    """Find a mistake in the options before anything is started."""
    settings = Settings.resolve(options)
    for name in settings.transports:
        registry.find(name)
    return settings


def find_server(named: str | None) -> Path:
    return nats_binary.find(functools.partial(notes.print, soft_wrap=True), named)


@contextlib.contextmanager
def on_a_bus(options: dict[str, Any], nats_server: str | None) -> Iterator[dict[str, Any]]:
    """Yield options that lead to a running bus: the user's, or else one started for the block."""
    if is_set("nats", options):
        startup.check_bus(Settings.resolve(options))
        yield options
    else:
        with NatsServer(find_server(nats_server)) as server:
            yield {**options, "nats": server.url}


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024 or unit == "GiB":
            break
        nbytes /= 1024
    return f"{nbytes:.4g} {unit}"
