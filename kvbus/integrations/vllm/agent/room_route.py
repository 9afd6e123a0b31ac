"""Routes by which a proxy learns why a room failed, or frees one that it has given up.

vLLM's answer to a failed load gives no reason, and prefill holds a ticket's blocks to a timeout.
The paths are under /v1, so that vLLM's API key guards them. A room's id can't be guessed.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from starlette.responses import JSONResponse

from kvbus.integrations.vllm.agent.calls import Cores

if TYPE_CHECKING:
    from kvbus.integrations.vllm.agent.moves import Moves

# Ranks may disagree for a moment, and then the least settled of them speaks for the room.
_STATES = ("failed", "open", "succeeded", "unknown")


def add(app: Any, moves: Callable[[], Moves | None]) -> None:
    async def call_off(asked: Any) -> Any:
        if not re.fullmatch("[0-9a-f]{16}", room := asked.path_params["room"]):
            return _malformed()
        if of_this_process := moves():
            await of_this_process.call_off(int(room, 16))
        return JSONResponse({})

    app.add_route("/v1/kvbus/loans/{room}", call_off, methods=["DELETE"])
    app.add_route("/v1/kvbus/rooms/{room}", _answer, methods=["GET", "DELETE"])


async def _answer(asked: Any) -> Any:
    if not re.fullmatch("[0-9a-f]{16}", room := asked.path_params["room"]):
        return _malformed()
    cores = Cores(asked.app.state.engine_client)
    notes = await cores.workers("room", room, asked.method == "DELETE")
    return JSONResponse(min(notes, key=lambda note: _STATES.index(note["state"])))


def _malformed() -> Any:
    error = {"message": "a room is 16 hexadecimal digits, as in `remote_room`", "code": 400}
    return JSONResponse({"error": error}, 400)
