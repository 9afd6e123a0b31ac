"""The one way in which kvbus's commands start a long-lived process."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvbus.tools.local import die_with_parent


class OwnedProcess(subprocess.Popen[bytes]):
    """A direct child, which the kernel kills, with its own children, when this process ends.

    Signal it by its methods, never by its pid. They send nothing once it has been reaped, and
    until then its pid can't be reused. It has a session of its own, so Ctrl-C reaches only the
    owner, who stops things in order.
    """

    def __init__(self, command: Sequence[str | Path], **options: Any) -> None:
        theirs, ours = os.pipe()
        self._lifeline = os.fdopen(ours, "wb", buffering=0)
        try:
            super().__init__(
                [sys.executable, "-I", "-S", die_with_parent.__file__, str(theirs), *command],
                pass_fds=[theirs],
                start_new_session=True,
                **options,
            )
        except BaseException:
            self._lifeline.close()
            raise
        finally:
            os.close(theirs)

    @property
    def running(self) -> bool:
        return self.poll() is None

    def close(self) -> None:
        """Kill whatever is left of it and of its children, and reap it."""
        self._lifeline.close()
        self.kill()
        self.wait()
