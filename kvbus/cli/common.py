"""What commands share: the manager's flags, a bus to run on, and the terminal."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from kvbus.apps.local import nats_binary
from kvbus.apps.local.nats_server import NatsServer
from kvbus.services import startup
from kvbus.services.options import variable
from kvbus.services.settings import Settings
from kvbus.transport import registry

# Users' text is never read as markup.
out = Console(markup=False, highlight=False, emoji=False)
notes = Console(markup=False, highlight=False, emoji=False, stderr=True)

Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]
NatsServerPath = Annotated[
    str | None,
    typer.Option(help=f"The nats-server to start if there is no --nats. Or {nats_binary.SETTING}."),
]


def with_manager_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` a flag for each KVManager option, gathered into its `options` argument.

    Secrets have no flag, because anyone on the host can read a command line.
    """
    flags = [option for option in dataclasses.fields(Settings) if not option.metadata["secret"]]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {flag.name: arguments.pop(flag.name) for flag in flags}
        command(**arguments, options={key: text for key, text in given.items() if text is not None})

    own = inspect.signature(command, eval_str=True).parameters
    parameters = [own[name] for name in own if name != "options"] + list(map(_parameter, flags))
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameter(flag: dataclasses.Field[Any]) -> inspect.Parameter:
    names = ["--transport"] * (flag.name == "transports") + [f"--{flag.name.replace('_', '-')}"]
    meaning = flag.metadata["meaning"]
    option = typer.Option(*names, help=meaning, rich_help_panel="Manager options (also KVBUS_*)")
    return inspect.Parameter(
        flag.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[str | None, option],
    )


def checked(options: dict[str, Any]) -> Settings:
    """Find a mistake in the options before anything is started."""
    settings = Settings.resolve(options)
    for name in settings.transports:
        registry.find(name)
    return settings


def uses_own_bus(options: dict[str, Any]) -> bool:
    return "nats" in options or bool(os.environ.get(variable("nats"), "").strip())


def find_server(named: str | None) -> Path:
    return nats_binary.find(functools.partial(notes.print, soft_wrap=True), named)


@contextlib.contextmanager
def on_a_bus(options: dict[str, Any], nats_server: str | None) -> Iterator[dict[str, Any]]:
    """Yield options that lead to a running bus: the user's, or else one started for the block."""
    if uses_own_bus(options):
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
