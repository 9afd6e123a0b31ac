"""An instance's names. Decode knows prefill only as the router's bootstrap host and port."""

from __future__ import annotations

import os
import socket
import threading

from sglang.srt.runtime_context import get_disagg, get_parallel, get_serving
from sglang.srt.utils.network import NetworkAddress

from kvbus import KVManager, KVSender, UsageError

# How long another instance gets to say that a name is its own.
OBJECTION_S = 0.25


def of_instance(role: str) -> tuple[str, int]:
    """The best guess at what the router calls this server, and its HTTP port.

    Every rank gets the first node's, since the others serve no HTTP and need neither flag.
    """
    serving, parallel = get_serving(), get_parallel()
    host = serving.host
    if host in ("", "0.0.0.0", "::"):
        host = os.environ.get("SGLANG_HOST_IP") or socket.gethostname()
    disagg = get_disagg()
    may_prefill = role == "prefill" or disagg.enable_pd_role_switch  # one name for both roles
    port = disagg.disaggregation_bootstrap_port if may_prefill else serving.port
    instance: tuple[str, int] = NetworkAddress(host, port).to_host_port_str(), serving.port
    if parallel.nnodes > 1:
        instance = parallel.world_group.broadcast_object(instance, src=0)
    return instance


class Names:
    """Adds each bootstrap address that the router uses as an alias of this prefill rank.

    It adds none if aliases were given in the settings.
    """

    def __init__(self, manager: KVManager) -> None:
        self._manager = manager
        self._learns = not manager.settings["aliases"]
        self._known = {manager.name}

    def expect(self, bootstrap_addr: str, sender: KVSender) -> None:
        """Let decode find `sender` by this address, or else abort it."""
        host, _, port = bootstrap_addr.rpartition(":")  # on prefill, IPv6 comes without brackets
        name = NetworkAddress(host, int(port)).to_host_port_str()
        if name in self._known or not self._learns:
            return
        # Two instances that share a name both stop serving, so ask before taking it. That can't
        # wait for a poll: SGLang polls a bootstrapping request on the first PP stage alone.
        self._manager.lookup(name)
        threading.Timer(OBJECTION_S, self._take, (name, sender)).start()

    def _take(self, name: str, sender: KVSender) -> None:
        holder = self._manager.lookup(name)
        if holder and holder.role == "prefill" and holder.name != self._manager.name:
            sender.abort(f"the request calls this server {name!r}, but that is {holder.name!r}")
            return
        try:
            self._manager.add_alias(name)
            self._known.add(name)
        except UsageError as error:
            sender.abort(error)
