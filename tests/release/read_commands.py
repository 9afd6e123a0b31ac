"""Facts that are found by running things: the `kvbus` command, its services, and a rank."""

import contextlib
import pkgutil
import secrets
import sys
from unittest import mock

import typer
from aiohttp import web
from prometheus_client import CollectorRegistry
from read_exports import default
from read_sources import project

import kvbus


class _Reached(BaseException):
    """Stops a command at the call that we wanted to see, past any `except Exception`."""


def facts(nats_url):
    bus = {"nats": nats_url, "cluster": secrets.token_hex(4)}
    yield from _rank_metrics(bus)
    root = typer.main.get_command(_run_until(typer.Typer, "__call__"))
    yield from _command("command kvbus", root)
    if "ctl" in root.commands:
        yield from _control_commands(root.commands["ctl"])
    for service in root.commands["serve"].commands:
        yield from _service(service, bus)


def _run_until(kind, method, *arguments):
    """Run the console entry point until it calls this method, and return the method's `self`."""

    def stop(self, *args, **kwargs):
        raise _Reached(self)

    main = pkgutil.resolve_name(project()["scripts"]["kvbus"])
    with mock.patch.object(kind, method, stop), mock.patch("sys.argv", ["kvbus", *arguments]):
        try:
            with contextlib.redirect_stdout(sys.stderr):
                main()
        except _Reached as reached:
            return reached.args[0]
    raise AssertionError(f"`kvbus {' '.join(arguments)}` never called {kind.__name__}.{method}")


def _command(subject, command):
    yield (subject,)
    position = 0
    for parameter in command.params:
        traits = ["required" if parameter.required else default(parameter.default)]
        if parameter.nargs == -1 or parameter.multiple:
            traits.append("repeats")
        if parameter.envvar:
            traits.append(f"variable {parameter.envvar}")
        if parameter.param_type_name == "argument":
            yield f"{subject}({parameter.name.upper()})", f"position {position}", *traits
            position += 1
        else:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield f"{subject}({flag})", "switch" if parameter.is_flag else "value", *traits
    for name, child in getattr(command, "commands", {}).items():
        yield from _command(f"{subject} {name}", child)


def _control_commands(ctl):
    """The end of its help has a paragraph for each, like `abort room= reason=: ...`."""
    for paragraph in ctl.epilog.split("\n\n"):
        name, *arguments = paragraph.partition(":")[0].split()
        yield (f"command kvbus ctl INSTANCE {name}",)
        yield from ((f"command kvbus ctl INSTANCE {name}({field})",) for field in arguments)


def _service(service, bus):
    """Its routes and metrics as they stand when it is about to listen."""
    flags = [f"--{name}={value}" for name, value in {**bus, "http-port": 0}.items()]
    with _registered() as collectors:
        runner = _run_until(web.AppRunner, "setup", "serve", service, *flags)
    for route in runner.app.router.routes():
        if route.method != "HEAD":  # aiohttp adds one for each GET
            yield (f"route {service} {route.method} {route.resource.canonical}",)
    yield from _metrics(service, collectors)


def _rank_metrics(bus):
    layout = kvbus.KVLayout.mla(layers=1, latent_dim=8, dtype="float16", page_size=1)
    pool = kvbus.KVPool.allocate(layout, kvbus.Rank(), pages=1)
    manager = kvbus.KVManager("prefill", "p0", pool, transports=["shm"], **bus)
    try:
        with _registered() as collectors:
            manager.join_registry(CollectorRegistry())
        return list(_metrics("rank", collectors))
    finally:
        manager.close(0)


@contextlib.contextmanager
def _registered():
    collectors = []
    with mock.patch.object(CollectorRegistry, "register", lambda _, one: collectors.append(one)):
        yield collectors


def _metrics(owner, collectors):
    for collector in collectors:
        for family in collector.collect():
            # A family may have no series yet, and then only `_labelnames` has its labels.
            labels = {name for one in (family, collector) for name in _label_names(one)}
            labels |= {name for sample in family.samples for name in sample.labels} - {"le"}
            traits = [family.type, f"labels ({', '.join(sorted(labels))})"]
            if bounds := {float(s.labels["le"]) for s in family.samples if "le" in s.labels}:
                traits.append(f"buckets {' '.join(f'{bound:.12g}' for bound in sorted(bounds))}")
            yield f"metric {owner} {family.name}{'_total' * (family.type == 'counter')}", *traits


def _label_names(source):
    return getattr(source, "_labelnames", ())
