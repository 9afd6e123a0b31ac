"""A child lives exactly as long as its owner wants it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kvbus import KVBusError
from kvbus.tools.local import die_with_parent
from kvbus.tools.local.nats_server import NatsServer
from kvbus.tools.local.process import OwnedProcess
from tests.support.host import PATIENCE_S, until


def test_closing_it_ends_its_own_children_too():
    script = "sleep 600 & echo $!; wait"
    with OwnedProcess(["sh", "-c", script], stdout=subprocess.PIPE) as process:
        grandchild = psutil.Process(int(process.stdout.readline()))
        process.close()

    def ended():
        try:
            return grandchild.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(ended, "the grandchild to end")


def test_it_outlives_the_thread_that_started_it():
    def echoes(process):
        process.stdin.write(b"x")
        return process.stdout.read(1) == b"x"

    def start():
        process = OwnedProcess(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        assert echoes(process)
        return process

    with ThreadPoolExecutor(1) as thread:
        started = thread.submit(start)
    with started.result() as process:
        assert echoes(process)
        process.close()


def test_a_program_whose_owner_has_already_gone_never_runs():
    theirs, ours = os.pipe()
    os.close(ours)
    command = [sys.executable, "-I", die_with_parent.__file__, str(theirs), "echo", "ran"]
    done = subprocess.run(
        command, pass_fds=[theirs], start_new_session=True, capture_output=True, timeout=PATIENCE_S
    )
    os.close(theirs)
    assert (done.returncode, done.stdout, done.stderr) == (1, b"", b"")


def test_a_server_that_cannot_be_run_is_named(tmp_path):
    with pytest.raises(KVBusError, match=r"did not start: can't run .*missing: No such file"):
        NatsServer(tmp_path / "missing")
