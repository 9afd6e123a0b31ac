"""What a container engine's network gives: a namespace each on a bridge, names, published ports."""

import contextlib
import socket
import subprocess
import threading

from tests.deploy.files import output_of


class Network(contextlib.ExitStack):
    def __init__(self, number):
        super().__init__()
        interfaces = [name for _, name in socket.if_nameindex()]
        routes = output_of("ip", "route", "show", "default")
        assert not routes, f"start this with tests/deploy/run, not on a host with {interfaces}"
        self._bridge, self._prefix = f"stack{number}", f"10.77.{number}"
        self.host_address = f"{self._prefix}.1"
        self.addresses = {}
        self._holders = {}
        _ip(
            f"link add {self._bridge} up type bridge",
            f"address add {self.host_address}/24 dev {self._bridge}",
        )
        self.callback(_ip, f"link delete {self._bridge}")

    def add(self, name):
        """A namespace, which lasts while its holder's standard input is open."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
        holder = self._holders[name] = self.enter_context(subprocess.Popen(command, **pipes))
        assert holder.stdout.readline()
        address = self.addresses[name] = f"{self._prefix}.{len(self._holders) + 1}"
        link = f"name veth{holder.pid} up master {self._bridge}"
        _ip(f"link add {link} type veth peer name eth0 netns {holder.pid}")
        _ip(
            "link set lo up",
            "link set eth0 up",
            f"address add {address}/24 dev eth0",
            inside=self.enter(name),
        )

    def enter(self, name):
        """The start of a command that runs in that namespace."""
        return ["nsenter", f"--net=/proc/{self._holders[name].pid}/ns/net"]

    def publish(self, address, name, port):
        listener = self.enter_context(socket.create_server(address))
        self.callback(listener.shutdown, socket.SHUT_RDWR)
        _spawn(_accept, listener, (self.addresses[name], port))


def _ip(*commands, inside=()):
    output_of(*inside, "ip", "-batch", "-", input="\n".join(commands))


def _spawn(job, *arguments):
    threading.Thread(target=job, args=arguments, daemon=True).start()


def _accept(listener, target):
    with contextlib.suppress(OSError):
        while True:
            _spawn(_relay, listener.accept()[0], target)


def _relay(client, target):
    with contextlib.suppress(OSError), client, socket.create_connection(target) as server:
        _spawn(_pump, client, server)
        _pump(server, client)


def _pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
