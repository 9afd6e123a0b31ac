"""Becomes a program that can't outlive its owner: `python die_with_parent.py FD PROGRAM ARGS...`.

FD is the read end of a pipe, whose write end only the owner holds. Linux signals a pipe's reader
when the last writer goes, and here that signal is SIGKILL, for this whole process group. So the
program ends however the owner did, also if it is frozen or stuck in C. PR_SET_PDEATHSIG would not
do: it fires when the owner's starting thread ends, and spares the program's own children.

The file imports nothing of kvbus, so that it starts quickly.
"""

import fcntl
import os
import signal
import sys


def main(lifeline: int, command: list[str]) -> None:
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())  # only a group that this process leads
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    try:
        os.read(lifeline, 1)
    except BlockingIOError:
        pass
    else:  # the owner went before the signal was set up
        sys.exit(1)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"can't run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
