"""Starts ranks for one test, in a cluster of its own, and stops them afterwards."""

import contextlib
import functools
import itertools
import os
import secrets
import signal

import kvbus
from kvbus.tools.local.child import Child
from tests.support.host import PATIENCE_S, Host

_rooms = itertools.count(1000)

# For tests in which a peer falls silent. Short, yet far above any stall of a busy test machine.
BRISK = {"peer_timeout": 2.0}


class Remote:
    """A Host in a child process."""

    def __init__(self, prefix=(), kind="tests.support.host:Host"):
        self.child = Child("test-host", kind, {}, prefix)
        self._ready = False

    def signal(self, number):
        self.child.signal(number)
        if number == signal.SIGSTOP:  # its threads run on until one of them has taken the signal
            os.waitid(os.P_PID, self.child.pid, os.WSTOPPED | os.WNOWAIT)

    def __getattr__(self, method):
        return functools.partial(self._call, method)

    def _call(self, method, *args):
        if not self._ready:
            self.child.ready()
            self._ready = True
        self.child.begin(method, *args)
        return self.child.result(2 * PATIENCE_S)


def grid(tp=1, pp=1, dp=1, **shape):
    sizes = {"tp_size": tp, "pp_size": pp, "dp_size": dp}
    places = itertools.product(range(dp), range(pp), range(tp))
    return [{**shape, **sizes, "dp": d, "pp": p, "tp": t} for d, p, t in places]


class Fleet(contextlib.ExitStack):
    def __init__(self, url):
        super().__init__()
        self.options = {"nats": url, "cluster": secrets.token_hex(4), "drain_on_sigterm": False}

    def manager(self, role, name, pool, **options):
        manager = kvbus.KVManager(role, name, pool, **{**self.options, **options})
        self.callback(manager.close, 0)
        return manager

    def remote(self, prefix=()):
        remote = Remote(prefix)
        self.callback(remote.child.stop)
        return remote

    def start(self, role, name, shapes=None, on=None, **options):
        """Start an instance: in this process, unless `on` is a Remote."""
        if on is None:
            on = Host()
            self.callback(on.close)
        on.start(role, name, shapes or grid(), {**self.options, **options})
        return on

    def pair(self, shapes=None, **options):
        """In this process: prefill "p0" and decode "d0"."""
        roles = (("prefill", "p0"), ("decode", "d0"))
        return [self.start(role, name, shapes, **options) for role, name in roles]


def begin(prefill, decode, num_tokens=37, *, name="p0", chunk_pages=3, prefix=0, below_layer=None):
    room = next(_rooms)
    decode.wipe()
    prefill.open(room)
    decode.open(room, name)
    decode.init(room, num_tokens, prefix, below_layer)
    prefill.send(room, num_tokens, chunk_pages)
    return room


def succeeds(prefill, decode, room):
    """Returns the senders' and the receivers' outcomes."""
    received, sent = decode.wait(room), prefill.wait(room)
    for result in received + sent:
        assert (result["state"], result["error"], result["wrong"]) == ("Success", None, [])
    assert sum(r["bytes"] for r in received) == sum(s["bytes"] for s in sent)
    prefill.clear(room)
    decode.clear(room)
    return sent, received


def hand_off(prefill, decode, *args, **kwargs):
    return succeeds(prefill, decode, begin(prefill, decode, *args, **kwargs))


def both_ways(fleet, shapes, options, on=(None, None), **room):
    """A room each way between two instances of role "both". Returns their transports."""
    a, b = (
        fleet.start("both", name, shapes, at, **options) for name, at in zip("ab", on, strict=True)
    )
    rooms = hand_off(a, b, name="a", **room), hand_off(b, a, name="b", **room)
    return {result["transport"] for _, received in rooms for result in received}


def fails(room, code, words, *hosts):
    for host in hosts:
        for result in host.wait(room):
            assert (result["state"], result["code"]) == ("Failed", code), result
            assert all(word in result["error"] for word in words), result
