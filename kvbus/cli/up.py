"""`kvbus up`."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
from typing import Annotated, Any

import typer
from rich.table import Table

from kvbus.cli.common import Config, NatsServerPath, find_server, is_set, out, resolve, with_flags
from kvbus.errors import UsageError
from kvbus.manager import startup
from kvbus.observability import logs
from kvbus.services import devices
from kvbus.services.serving.settings import (
    GatewaySettings,
    MetricsSettings,
    ServiceSettings,
    WorkerSettings,
)
from kvbus.services.workers import model
from kvbus.tools.local.nats_server import NatsServer
from kvbus.tools.local.stack import Stack
from kvbus.tools.local.supervised import Supervised


def _port(meaning: str) -> Any:
    return typer.Option(min=0, max=65535, help=f"{meaning} 0 picks one.")


@with_flags(WorkerSettings, without=("name", "http_port", "port", "rank_metrics_port", "aliases"))
def up(
    *,
    prefill: Annotated[int, typer.Option(min=1, max=64, help="Prefill workers.")] = 1,
    decode: Annotated[int, typer.Option(min=1, max=64, help="Decode workers.")] = 1,
    http_port: Annotated[int | None, _port("The gateway's port. Default: 8000.")] = None,
    metrics_port: Annotated[int | None, _port("The metrics port. Default: 9400.")] = None,
    nats_port: Annotated[int, _port("The embedded bus's port.")] = 4222,
    nats_server: NatsServerPath = None,
    config: Config = None,
    options: dict[str, Any],
) -> None:
    """Run a gateway, workers and metrics on an embedded bus, until interrupted."""
    if not is_set("log_format", options, config):
        options["log_format"] = "text"
    counts = {"prefill": prefill, "decode": decode}
    roles = {role: resolve(WorkerSettings, options, config, role) for role in counts}
    for settings in roles.values():
        model.check_installed(settings.model)
        devices.check(settings.device)
    front = {"http_host": options.pop("http_host", None)}
    gateway = resolve(GatewaySettings, {**front, "http_port": http_port}, config, "gateway")
    metrics = resolve(MetricsSettings, {**front, "http_port": metrics_port}, config, "metrics")
    if gateway.http_port and gateway.http_port in (metrics.http_port, nats_port):
        raise UsageError(f"the gateway and another service can't share port {gateway.http_port}")
    logs.configure("up", settings.log_level, settings.log_format)
    cores_each = len(os.sched_getaffinity(0)) // (prefill + decode)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores_each)))

    with contextlib.ExitStack() as running:
        server = None
        if is_set("nats", options, config):
            startup.check_bus(settings)
            bus = str(settings.access())
        else:
            server = NatsServer(find_server(nats_server), _login(settings), nats_port)
            bus = options["nats"] = running.enter_context(server).url
        options |= {"config": config} if config else {}

        def add(service: str, its: ServiceSettings, host: str, port: int, **own: str) -> Supervised:
            given = {**options, **own}
            if service == "gateway":  # the flag is the workers'
                given.pop("max_requests", None)
            supervised = Supervised(service, given, host, port, its.grace_period)
            running.callback(supervised.close)
            return supervised

        first = add("gateway", gateway, gateway.http_host, gateway.http_port)
        last = add("metrics", metrics, metrics.http_host, metrics.http_port)
        workers = [
            add(role, roles[role], "127.0.0.1", 0, name=f"{role[0]}{number}")
            for role, count in counts.items()
            for number in range(count)
        ]
        # The gateway's requests need the workers, and their last reports need the metrics service.
        stack = Stack([[first], workers, [last]], server)
        stack.run(on_ready=lambda: _show(first, last, workers, bus, settings.model))


def _show(
    gateway: Supervised, metrics: Supervised, workers: list[Supervised], bus: str, model_name: str
) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(no_wrap=True)
    table.add_row("gateway", f"{gateway.url}/v1")
    table.add_row("metrics", f"{metrics.url}/metrics")
    table.add_row("bus", bus)
    for worker in workers:
        table.add_row(worker.service, f"{worker.name}, process {worker.pid}")
    out.print(table)
    body = {"model": model_name, "messages": [{"role": "user", "content": "Hello"}]}
    curl = f"curl {gateway.url}/v1/chat/completions -d {shlex.quote(json.dumps(body))}"
    typer.echo(f"\nReady. Ctrl-C stops it all. Try:\n  {curl}")


def _login(settings: WorkerSettings) -> str:
    """The embedded bus is on loopback, and asks for whichever login the options hold."""
    if settings.nats_token:
        return f"authorization {{ token: {json.dumps(settings.nats_token, ensure_ascii=False)} }}"
    if settings.nats_user:
        user, password = (
            json.dumps(text, ensure_ascii=False)
            for text in (settings.nats_user, settings.nats_password)
        )
        return f"authorization {{ user: {user}, password: {password} }}"
    return ""
