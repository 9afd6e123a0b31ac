"""Keeps kvbus's sockets and mappings out of a child that the host program forks.

A child that held a copy would keep a dead rank's port taken and its links open, so that no peer
saw it hang up. The child's copies are replaced rather than closed: their Python objects live on
there, and must not close a number that has since been given to something else.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar


class _File(Protocol):
    """Anything with a descriptor, which it gives as None or -1 while it has none."""

    def fileno(self) -> int | None: ...


File = TypeVar("File", bound=_File)
Owner = TypeVar("Owner")

_actions: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def in_child(owner: Owner, action: Callable[[Owner], None]) -> None:
    """Call `action(owner)` in each child that is forked while `owner` lives."""
    _actions[owner] = action


def private(file: File) -> File:
    """Returns `file`, whose descriptor no forked child will hold."""
    in_child(file, let_go)
    return file


def let_go(file: _File) -> None:
    """Put /dev/null in the place of its descriptor."""
    if (fd := file.fileno()) is not None and fd >= 0:
        with open(os.devnull, "rb", buffering=0) as null:
            os.dup2(null.fileno(), fd, inheritable=False)


def _after_fork() -> None:
    for owner, action in list(_actions.items()):
        with contextlib.suppress(OSError, ValueError):  # it has been closed
            action(owner)
    _actions.clear()


os.register_at_fork(after_in_child=_after_fork)
