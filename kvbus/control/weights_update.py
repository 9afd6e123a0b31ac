"""A server's weights version, and the guard around each change of its weights."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from kvbus import limits
from kvbus.control.admission import Admission
from kvbus.errors import UsageError
from kvbus.messages.commands import Abort, Command, UpdateWeights

if TYPE_CHECKING:
    from kvbus.control.server import Server

_UPDATING = "is updating its weights"
DAMAGED = "may have damaged weights, and needs an update"


def next_version(version: str | None, command: Command | None = None) -> str:
    """None is followed by "1", "7" by "8", "v7" by "v8", and "base" by "base1".

    Two servers may count to one number with other weights. A room compares the fingerprints of
    folders, but a source has none, so the version then names it: "8@step-900".
    """
    counted = (version or "").partition("@")[0]
    counted = re.sub(r"[0-9]*\Z", lambda tail: str(int(tail[0] or 0) + 1), counted, count=1)
    source = command.source if isinstance(command, UpdateWeights) else None
    return f"{counted}@{source[-48:]}" if source else counted


class WeightsState:
    """The version of a server's weights, and what is being done with them."""

    def __init__(self, server: Server, admission: Admission, version: str | None) -> None:
        self.server = server
        self.admission = admission
        self.version = version
        self.offers = 0  # to other servers, which are reading the weights

    @property
    def updating(self) -> bool:
        return _UPDATING in self.admission.holds

    def choose(self, version: str | None, command: Command) -> str:
        """The version for new weights: the one that was asked for, or else the next."""
        if version is None:
            return next_version(self.version, command)
        if version == self.version:
            raise UsageError(
                f"the weights version is {version!r} already; new weights need another"
            )
        return limits.name("version", version)

    async def set_version(self, version: str | None) -> None:
        await self.server.set_weights_version(version)
        self.version = version


class WeightsUpdate:
    """Change the weights inside `async with update:`, so that no request sees two versions.

    Entering refuses new requests and waits for the running ones. Leaving gives the ranks the new
    version, and admits requests again. Drop the prefix cache inside the block.

    If the block raises, the version stays. After a `UsageError`, which says that nothing was
    changed, the server goes on serving. After any other error its weights may be half written, so
    it refuses requests until an update succeeds or an operator sets a new version.

    Attributes:
        version: What the version will be. It may be set inside the block.
        deadline: The command's, on the clock of `time.monotonic`.
        done: Whether the block has run to its end.
    """

    def __init__(
        self,
        state: WeightsState,
        version: str | None,
        deadline: float,
        *,
        abort_running: bool = False,
        wait: bool = True,
    ) -> None:
        self.version = version
        self.deadline = deadline
        self.done = False
        self._state = state
        self._abort_running = abort_running
        self._wait = wait

    async def __aenter__(self) -> WeightsUpdate:
        server, admission = self._state.server, self._state.admission
        if self._state.updating or self._state.offers:
            doing = "another update is under way" if self._state.updating else "it is sending them"
            raise UsageError(f"its weights can't change now: {doing}")
        admission.hold(_UPDATING)
        try:
            if self._abort_running:
                reason = f"{server.info.name} {_UPDATING}"
                await server.abort(Abort(all=True, reason=reason), self.deadline)
            if self._wait and not server.status().paused:
                await admission.wait_until_idle(self.deadline)
        except BaseException:
            admission.lift(_UPDATING)
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        admission = self._state.admission
        try:
            if not isinstance(error, UsageError):
                admission.hold(DAMAGED)
            if error is None:
                await self._state.set_version(self.version)
                self.done = True
                admission.lift(DAMAGED)
        finally:
            admission.lift(_UPDATING)
