"""The `kvbus` command. A failure is one sentence on stderr, and a non-zero exit."""

from __future__ import annotations

import logging
import signal
import sys
from typing import Annotated

import typer

import kvbus
from kvbus.cli import bench, ctl, demo, doctor, look, plan, serve, up
from kvbus.errors import printable

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.command()(up.up)
app.add_typer(serve.app, name="serve")
app.command()(look.ps)
app.command()(look.why)
app.command(epilog=ctl.COMMANDS)(ctl.ctl)
app.command()(bench.bench)
app.command()(plan.plan)
app.command()(doctor.doctor)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """The KV-cache hand-off for prefill/decode-disaggregated LLM serving."""
    if version or context.invoked_subcommand is None:
        typer.echo(f"kvbus {kvbus.__version__}" if version else context.get_help())
        raise typer.Exit


def main() -> None:
    logging.getLogger("kvbus").addHandler(logging.NullHandler())
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(app(prog_name="kvbus", standalone_mode=False))
    except kvbus.KVBusError as error:
        _fail(str(error), 1)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if not hasattr(error, "format_message"):  # how Typer's releases all mark a usage error
            raise
        _fail(error.format_message(), 2)


def _fail(sentence: str, status: int) -> None:
    typer.echo(f"kvbus: {printable(sentence)}", err=True)
    sys.exit(status)
