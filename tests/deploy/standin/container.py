"""A command under bubblewrap, in place of a container.

It has its own processes, mounts and host name, a read-only root, a user that is not root, and no
capabilities. Its programs are this machine's, and not an image's.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from tests.deploy.files import ROOT, dockerfile

KVBUS_ENTRYPOINT = json.loads(dockerfile("ENTRYPOINT")[-1])
KVBUS_USER = dockerfile("USER")[-1]


class Container:
    """`mounts` is bubblewrap's flags, and `enter` leads into a network namespace."""

    def __init__(self, name, command, *, environment, user, mounts, hosts, enter, folder):
        self.name, self._command = name, command
        self._log = folder / f"{name}.log"
        hosts_file = folder / f"{name}.hosts"
        hosts = {"localhost": "127.0.0.1", **hosts}
        hosts_file.write_text("".join(f"{address} {host}\n" for host, address in hosts.items()))
        tools = Path(shutil.which("bwrap")).parent
        path = f"{Path(sys.executable).parent}:{tools}:/usr/bin:/bin"
        self._environment = {"PATH": path, **environment}
        programs = ["/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/sys", tools]
        programs += [sys.base_prefix, sys.prefix, ROOT / "kvbus"]
        uid, _, gid = str(user).partition(":")
        self._sandbox = [
            *(*enter, shutil.which("bwrap"), "--unshare-user", "--uid", uid, "--gid", gid or "0"),
            *("--unshare-pid", "--unshare-ipc", "--unshare-uts", "--hostname", name),
            *("--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev", "--die-with-parent"),
            *("--ro-bind", hosts_file, "/etc/hosts", *mounts),
            *(flag for path in programs for flag in ("--ro-bind-try", path, path)),
            *("--remount-ro", "/", "--chdir", "/"),
        ]
        self._process = None

    def start(self):
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                [*self._sandbox, *self._command], env=self._environment, stdout=log, stderr=log
            )

    def execute(self, command):
        return subprocess.run(
            [*self._sandbox, *command],
            env=self._environment,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def check_running(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"{self.name} ended with {self._process.returncode}:\n{self.log()}")

    def terminate(self):
        """The signal goes to the command, which is the child of bubblewrap's own init."""
        (init,) = psutil.Process(self._process.pid).children()
        os.kill(init.children()[0].pid, signal.SIGTERM)

    def wait(self, timeout_s):
        return self._process.wait(timeout_s)

    def kill(self):
        if self._process and self._process.poll() is None:
            family = psutil.Process(self._process.pid).children(recursive=True)
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.kill()
            self._process.wait()

    def remove(self):
        self.kill()
        print(f"---- {self.name}", *self.log().splitlines()[-10:], sep="\n")
