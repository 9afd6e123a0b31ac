"""`kvbus up` and `bench` under signals, and the deaths of their children."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.host import PATIENCE_S, until
from tests.support.served import fetch

UP = ["up", "--model=synthetic", "--http-port=0", "--metrics-port=0", "--nats-port=0"]
# Leads a session, leaves a canary in its process group, and becomes the command.
WITH_A_CANARY = 'sleep 600 >/dev/null & echo $!; exec env --default-signal=INT,HUP "$@"'


class Run(subprocess.Popen):
    """A command in a process group of its own, which it shares with a bystander."""

    def __init__(self, folder, *arguments, prefix=(), **env):
        self._mark, self._log = str(folder), folder / "log"
        command = [*prefix, sys.executable, "-m", "kvbus", *arguments]
        with self._log.open("w") as log:
            super().__init__(
                ["sh", "-c", WITH_A_CANARY, "sh", *command],
                env={**os.environ, **env, "TEST_FAMILY": self._mark},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        self._canary = psutil.Process(int(self.stdout.readline()))

    @property
    def log(self):
        return self._log.read_text()

    def offspring(self):
        """Orphans too, which the inherited mark gives away."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_FAMILY") == self._mark:
                    found.append(process)
        return [process for process in found if process.pid not in (self.pid, self._canary.pid)]

    def children(self, word):
        """Quick enough to catch one in the middle of its start."""
        found = []
        for child in psutil.Process(self.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if word in child.cmdline() or word == child.name():
                    found.append(child)
        return found

    def ready(self):
        shown = {}
        while (line := self.stdout.readline()) != "\n":
            assert line, self.log
            shown.update([line.split(None, 1)])
        self._gateway = shown["gateway"].strip()
        self.decode = psutil.Process(int(shown["decode"].split()[-1]))

    def serves(self):
        body = json.dumps({"model": "synthetic", "prompt": "hi"}).encode()
        return fetch(f"{self._gateway}/completions", body)[0] == 200

    def ends(self):
        """Its exit status, once it is known to have left nothing and to have harmed nobody."""
        status = self.wait(PATIENCE_S)
        until(lambda: not self.offspring(), "its children to end")
        assert self._canary.status() != psutil.STATUS_ZOMBIE, "the bystander was signalled"
        assert "Traceback" not in self.log
        return status

    def __exit__(self, *details):
        self.kill()
        for process in (*self.offspring(), self._canary):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        super().__exit__(*details)


def freeze(process):
    process.suspend()
    until(lambda: process.status() == psutil.STATUS_STOPPED)


@pytest.mark.long
@pytest.mark.parametrize(
    ("number", "child", "status"),
    [
        (signal.SIGTERM, "gateway", 0),
        (signal.SIGINT, "prefill", 0),
        (signal.SIGHUP, "decode", 0),
        (signal.SIGKILL, "gateway", -signal.SIGKILL),
        (signal.SIGKILL, "-p", -signal.SIGKILL),  # a flag that only the bus has
    ],
)
def test_a_signal_while_a_child_starts_ends_its_own_children_and_no_other(
    tmp_path, number, child, status
):
    with Run(tmp_path, *UP) as up:
        until(lambda: up.children(child), f"{child} to be started")
        up.send_signal(number)
        assert up.ends() == status


@pytest.mark.long
def test_a_service_that_dies_at_its_start_is_named_and_ends_the_rest(tmp_path):
    with Run(tmp_path, *UP) as up:
        until(lambda: up.children("decode"))[-1].kill()
        assert up.ends() == 1
        assert "kvbus: d0 stopped while it was starting" in up.log


@pytest.mark.long
def test_a_killed_bus_is_restarted_even_if_that_fails_at_first(tmp_path, server_binary):
    (link := tmp_path / "nats-server").symlink_to(server_binary)
    with Run(tmp_path, *UP, f"--nats-server={link}", prefix=["nohup"]) as up:
        up.ready()
        up.send_signal(signal.SIGHUP)  # which nohup wards off
        link.unlink()
        up.children("nats-server")[0].kill()
        until(lambda: "can't start the embedded NATS" in up.log, "a restart to fail")
        link.symlink_to(server_binary)
        until(lambda: up.children("nats-server") and up.serves(), "an answer")
        up.terminate()
        assert up.ends() == 0


@pytest.mark.long
def test_a_frozen_worker_is_killed_after_the_grace_period_and_named(tmp_path):
    with Run(tmp_path, *UP, "--grace-period=0.1") as up:
        up.ready()
        freeze(up.decode)
        up.terminate()
        assert up.ends() == 1
        assert up.log.endswith("kvbus: killed d0, still running after the grace period\n")


@pytest.mark.long
def test_a_second_signal_does_not_wait_for_the_grace_period(tmp_path):
    with Run(tmp_path, *UP, "--grace-period=3600") as up:
        up.ready()
        freeze(up.decode)
        up.terminate()
        until(lambda: not up.children("prefill"), "the workers' turn to stop")
        up.send_signal(signal.SIGINT)
        assert up.ends() == 128 + signal.SIGINT


@pytest.mark.long
def test_frozen_children_do_not_outlive_a_killed_bench(tmp_path):
    with Run(tmp_path, "bench", "--tokens=16", "--layers=1", "--repeats=1000000") as bench:
        server = until(lambda: bench.children("nats-server"))[0]
        until(lambda: len(server.net_connections()) == 3, "both ranks to reach the server")
        for process in bench.offspring():
            freeze(process)
        bench.kill()
        assert bench.ends() == -signal.SIGKILL
