"""A server's switch between prefill and decode, by SGLang's own `--enable-pd-role-switch`.

SGLang does it only while idle. It keeps the weights and the pool, drops its prefix cache, and has
each scheduler make its transfer backend anew.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sglang.srt.managers.io_struct import PdRoleSwitchReqInput
from sglang.srt.runtime_context import get_disagg

from kvbus import KVBusError, UsageError


class Roles:
    """`manager` is SGLang's TokenizerManager. `switched` is called after its own route's too."""

    def __init__(self, manager: Any, switched: Callable[[], None]) -> None:
        self._switch, manager.pd_role_switch = manager.pd_role_switch, self._watched
        self._switched = switched
        self.trouble: str | None = None

    def check(self, role: str) -> None:
        if role == "both":
            raise UsageError("an SGLang scheduler runs as prefill or as decode, and never as both")
        if not get_disagg().enable_pd_role_switch:
            raise UsageError("SGLang switches its role only with --enable-pd-role-switch")

    async def switch(self, role: str) -> None:
        # SGLang wants the size of decode's CUDA graphs. If their capture fails, it runs eagerly.
        result = await self._watched(
            PdRoleSwitchReqInput(new_role=role, decode_cuda_graph_memory_gb=0.0)
        )
        if not result.success:
            raise (UsageError if result.safe_to_restore else KVBusError)(result.message)

    async def _watched(self, obj: Any, request: Any = None) -> Any:
        result = await self._switch(obj, request)
        if result.success:
            self._switched()
        elif not result.safe_to_restore:
            self.trouble = "its role switch has failed halfway, and it needs a restart"
        return result
