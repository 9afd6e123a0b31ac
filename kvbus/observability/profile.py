"""Where this process's Python threads spend their time, sampled from inside it."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections import Counter

_EVERY_S = 0.01
_STACKS = 10_000


class Profile:
    """A sampling profiler. Its own thread counts every other's stack until `stop` or `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seen: Counter[str] = Counter()
        self._stop = threading.Event()
        self._until = time.monotonic() + seconds
        self._thread = threading.Thread(target=self._run, name="kvbus-profile", daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> dict[str, int]:
        """How often each stack was seen, in the folded form that flame graph tools read."""
        self._stop.set()
        self._thread.join()
        return dict(self._seen.most_common())

    def _run(self) -> None:
        self._sample()
        while not self._stop.wait(_EVERY_S) and time.monotonic() < self._until:
            self._sample()

    def _sample(self) -> None:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        for ident, top in sys._current_frames().items():
            if ident == self._thread.ident:
                continue
            calls = [
                f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
                for frame, _ in traceback.walk_stack(top)
            ]
            stack = ";".join([names.get(ident, "thread"), *reversed(calls)])
            self._seen[stack if stack in self._seen or len(self._seen) < _STACKS else "other"] += 1
