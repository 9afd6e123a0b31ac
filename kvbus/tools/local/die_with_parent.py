"""Runs a program that must not outlive its owner: `python die_with_parent.py PROGRAM ARGS...`.

The owner holds the other end of this process's standard input. When that closes, however the
owner ended, the program is stopped. The file imports nothing of kvbus, so that it starts quickly.
"""

import os
import signal
import subprocess
import sys
import threading


def main(command: list[str]) -> None:
    program = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    signal.signal(signal.SIGTERM, lambda *_: program.kill())
    print(program.pid, flush=True)

    def stop_when_orphaned() -> None:
        os.read(sys.stdin.fileno(), 1)
        program.kill()

    threading.Thread(target=stop_when_orphaned, daemon=True).start()
    os._exit(abs(program.wait()))


if __name__ == "__main__":
    main(sys.argv[1:])
