"""Closes managers that are still open when the interpreter exits or gets SIGTERM."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import signal
import threading
import time
import weakref
from types import FrameType

from kvbus.manager.actor import PARTING_S, Actor

# At exit there is no scheduler left to finish a room, so only those about to end are waited for.
EXIT_DRAIN_S = 1.0
_LONGEST_GRACE_S = 1e9

_actors: weakref.WeakSet[Actor] = weakref.WeakSet()


def watch(actor: Actor) -> None:
    _actors.add(actor)
    on_main_thread = threading.current_thread() is threading.main_thread()
    unhandled = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if actor.snapshot.settings.drain_on_sigterm and on_main_thread and unhandled:
        signal.signal(signal.SIGTERM, _on_sigterm)
    _bound_sigterm()


def unwatch(actor: Actor) -> None:
    """After the last manager has closed, SIGTERM ends the process at once again."""
    _actors.discard(actor)
    _bound_sigterm()
    if not _actors and signal.getsignal(signal.SIGTERM) is _on_sigterm:
        with contextlib.suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _bound_sigterm() -> None:
    """Have the process end once a drain must be over, even if no Python code can run."""
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        drains = [actor.snapshot.settings.drain_timeout + 5 * PARTING_S for actor in list(_actors)]
        with contextlib.suppress(ImportError, OSError):  # it was not built, or has no timer
            from kvbus.manager import _sigterm

            _sigterm.bound(math.ceil(min(max(drains, default=0), _LONGEST_GRACE_S)))


def _close_all(at_most_s: float) -> None:
    actors = list(_actors)
    drains = [min(actor.snapshot.settings.drain_timeout, at_most_s) for actor in actors]
    for actor, drain_s in zip(actors, drains, strict=True):
        actor.stop(drain_s)
    deadline = time.monotonic() + max(drains, default=0.0) + 4 * PARTING_S
    for actor in actors:
        actor.thread.join(max(0.0, deadline - time.monotonic()))


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    """Drain beside the program, which may still send chunks; then die as SIGTERM means."""

    def drain_and_die() -> None:
        _close_all(float("inf"))
        os.kill(os.getpid(), signal.SIGTERM)

    _bound_sigterm()  # an operator may have changed drain_timeout
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a second one ends the process at once
    threading.Thread(target=drain_and_die, name="kvbus-sigterm").start()


def _after_fork() -> None:
    _actors.clear()  # their threads did not come along
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


atexit.register(_close_all, EXIT_DRAIN_S)
os.register_at_fork(after_in_child=_after_fork)
