"""kvbus in its host's process: imports, forks and SIGTERM."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from kvbus.tools.local.process import OwnedProcess
from tests.support.fleet import fails

PREFILL = """
import ctypes, os, sys, numpy, kvbus
layout = kvbus.KVLayout.attention(layers=3, kv_heads=4, head_dim=8, dtype="float16", page_size=4)
kv = [numpy.zeros((64, 4, 4, 8), "float16") for _ in range(6)]
pool = kvbus.KVPool.wrap(layout, kv=kv, aux=numpy.zeros((64, 24), "uint8"))
manager = kvbus.KVManager("prefill", "p0", pool)
"""

FORKS = """
first, second = manager.sender(1), manager.sender(2)
first.init(4, 0)
first.send([0])
assert first.wait(60) is kvbus.KVPoll.Success
if not os.fork():
    calls = second.poll, second.wait, second.init, manager.health, lambda: manager.sender(3)
    for call in (*calls, manager.completed, manager.drain):
        try:
            call()
        except kvbus.UsageError as error:
            assert "forked" in str(error)
        else:
            sys.exit(f"{call} did not raise")
    print(os.getpid(), flush=True)
sys.stdin.read()
"""

# A second lock of a plain mutex never returns, whatever signals come.
STICKS_IN_C = """
mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
libc.pthread_mutex_lock(mutex)
print("stuck", flush=True)
libc.pthread_mutex_lock(mutex)
"""


@pytest.fixture
def run(fleet):
    """Runs a program that has a prefill rank, and returns it with the first line that it prints."""

    def run(rest, **options):
        options = {"nats": fleet.options["nats"], "cluster": fleet.options["cluster"], **options}
        env = os.environ | {f"KVBUS_{name.upper()}": str(value) for name, value in options.items()}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = OwnedProcess([sys.executable, "-c", PREFILL + rest], env=env, **pipes)
        fleet.callback(process.close)
        return process, process.stdout.readline()

    return run


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def test_a_forked_child_holds_nothing_of_kvbus_and_its_calls_raise(fleet, run, transport):
    decode = fleet.start("decode", "d0", peer_timeout=600)  # so only a hang-up can tell it
    for room in (1, 2):
        decode.open(room, "p0")
        decode.init(room, 4)
    ports = {"port": free_port(), "rank_metrics_port": free_port()}
    parent, line = run(FORKS, transports=transport, **ports)
    child = Path(f"/proc/{int(line)}")
    files = []
    for fd in (child / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            files.append(os.readlink(fd))
    assert [name for name in files if name.startswith(("socket:", "/memfd:"))] == []
    assert "memfd:kvbus" not in (child / "maps").read_text()

    os.kill(parent.pid, signal.SIGKILL)
    fails(2, "peer_lost", ["prefill 'p0'", "died"], decode)
    fleet.start("prefill", "p0", transports=[transport], **ports)
    assert (child / "maps").read_text()  # it still lives


@pytest.mark.parametrize("closed", ["here", "by another thread"])
def test_sigterm_after_close_ends_a_process_that_is_stuck_in_c(run, closed):
    elsewhere = "import threading; t = threading.Thread(target=manager.close); t.start(); t.join()"
    closing = "manager.close()" if closed == "here" else elsewhere
    process, _ = run(closing + STICKS_IN_C, drain_timeout=600)
    os.kill(process.pid, signal.SIGTERM)
    assert process.wait(60) == -signal.SIGTERM


@pytest.mark.long
def test_sigterm_with_a_manager_open_ends_a_process_that_is_stuck_in_c(run):
    process, _ = run(STICKS_IN_C, drain_timeout=0.1)
    os.kill(process.pid, signal.SIGTERM)
    assert process.wait(60) == -signal.SIGTERM


def test_sigterm_still_drains_through_a_handler_that_chains_to_ours(run):
    chains = """
import faulthandler, signal
faulthandler.register(signal.SIGTERM, open(os.devnull, "w"), chain=True)
second = kvbus.KVManager("decode", "d0", kvbus.KVPool.allocate(layout, pages=1))
print("waiting", flush=True)
sys.stdin.read()
"""
    process, _ = run(chains)
    os.kill(process.pid, signal.SIGTERM)
    assert process.wait(60) == -signal.SIGTERM


IMPORTS = """
import importlib, logging, os, signal, sys, threading, warnings
import numpy
def state():
    handlers = [signal.getsignal(number) for number in signal.Signals]
    logs = logging.root.level, list(logging.root.handlers)
    return dict(os.environ), handlers, logs, threading.active_count(), sys.getswitchinterval()
before = state()
for name in sys.argv[1:]:
    importlib.import_module(name)
assert state() == before
loaded = {"prometheus_client", "torch", "triton", "uvloop"} & set(sys.modules)
assert not loaded, loaded
"""


def test_an_import_changes_nothing_in_the_process():
    """Of the adapters, only SGLang's is loaded by a host that has not asked for kvbus."""
    names = ["kvbus", "kvbus.fake", "kvbus.control", "kvbus.scheduling", "kvbus.transport"]
    names += ["kvbus.integrations.sglang"]
    result = subprocess.run([sys.executable, "-c", IMPORTS, *names], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
