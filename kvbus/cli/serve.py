"""`kvbus serve NAME`."""

from __future__ import annotations

import asyncio
import logging
import os
import secrets
from typing import Any

import typer

from kvbus.cli.common import Config, resolve, with_flags
from kvbus.config.options import is_service_link, variable
from kvbus.errors import hint
from kvbus.messages.wire import Role
from kvbus.observability import logs
from kvbus.services.serving.settings import (
    SERVICES,
    GatewaySettings,
    MetricsSettings,
    ServiceSettings,
    WorkerSettings,
)
from kvbus.tools.local import nats_binary

log = logging.getLogger("kvbus")

# Each command imports its own service, so that no other command waits for aiohttp to load.
app = typer.Typer(help="Run one long-lived service.", no_args_is_help=True)


@app.command()
@with_flags(WorkerSettings)
def prefill(*, config: Config = None, options: dict[str, Any]) -> None:
    """Compute prompts' KV, and hand it off."""
    _run_worker("prefill", resolve(WorkerSettings, options, config, "prefill"))


@app.command()
@with_flags(WorkerSettings)
def decode(*, config: Config = None, options: dict[str, Any]) -> None:
    """Receive prompts' KV, and generate from it."""
    _run_worker("decode", resolve(WorkerSettings, options, config, "decode"))


@app.command()
@with_flags(GatewaySettings)
def gateway(*, config: Config = None, options: dict[str, Any]) -> None:
    """Serve OpenAI's API from pairs of prefill and decode servers."""
    from kvbus.services.gateway.service import Gateway

    settings = resolve(GatewaySettings, options, config, "gateway")
    _start_log("gateway", settings)
    asyncio.run(Gateway(settings).run())


@app.command()
@with_flags(MetricsSettings)
def metrics(*, config: Config = None, options: dict[str, Any]) -> None:
    """Serve one /metrics for every rank of the cluster."""
    from kvbus.services.metrics import MetricsService

    settings = resolve(MetricsSettings, options, config, "metrics")
    _start_log("metrics", settings)
    asyncio.run(MetricsService(settings).run())


def _run_worker(role: Role, settings: WorkerSettings) -> None:
    from kvbus.services.workers.service import WorkerService

    name = settings.name or f"{role}-{secrets.token_hex(3)}"
    _start_log(name, settings)
    asyncio.run(WorkerService(role, name, settings).run())


def _start_log(service: str, settings: ServiceSettings) -> None:
    logs.configure(service, settings.log_level, settings.log_format)
    known = {variable(key) for kind in SERVICES.values() for key in kind.__dataclass_fields__}
    known |= {"KVBUS_CONFIG", nats_binary.SETTING}
    for name in sorted(os.environ.keys() - known):
        if name.startswith("KVBUS_") and not is_service_link(name):
            log.warning("%s is no option, and is ignored%s", name, hint(name, known))
