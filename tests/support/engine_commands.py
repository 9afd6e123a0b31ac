"""A command of an engine's own, and a way to answer it on every rank of a host."""

from kvbus import control


class LoadAdapter(control.Command):
    name: str
    weights: control.Tensor | None = None


def handle(host, kind, handler):
    for manager in host.managers:
        manager.on_command(kind, lambda command, _, m=manager: handler(m.pool.rank, command))
