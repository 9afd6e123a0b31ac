"""Runs `kvbus`, and checks that it leaves no process behind."""

import contextlib
import os
import secrets
import subprocess
import sys

from tests.support.host import until


class Command(subprocess.Popen):
    def __init__(self, *arguments, env=(), stderr=subprocess.PIPE):
        self._mark = secrets.token_hex(8)  # inherited, so that orphans can be recognised
        super().__init__(
            # A shell's background job inherits SIGINT as ignored, and a user's terminal doesn't.
            ["env", "--default-signal=INT", sys.executable, "-m", "kvbus", *arguments],
            env={**os.environ, **dict(env), "TEST_FAMILY": self._mark},
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            start_new_session=True,
        )

    def family(self):
        import psutil  # conftest loads this module, also in the RDMA and GPU venvs, which lack it

        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_FAMILY") == self._mark:
                    found.append(process)
        return found

    def __exit__(self, *details):
        self.kill()
        super().__exit__(*details)
        until(lambda: not self.family(), "its children to end")


def kvbus(*arguments, env=()):
    with Command(*arguments, env=env) as command:
        output, errors = command.communicate()
    assert (command.returncode, errors) == (0, ""), errors + output
    return output


def refused(*arguments):
    """The one sentence that a failing command prints."""
    with Command(*arguments) as command:
        output, errors = command.communicate()
        assert command.family() == []
    assert command.returncode != 0
    assert (output, errors.count("\n"), errors[:7]) == ("", 1, "kvbus: "), errors
    return errors
