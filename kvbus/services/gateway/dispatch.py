"""Finds servers for a call, and tries others until one answers."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from dataclasses import replace

from kvbus.services.gateway.attempt import Attempt
from kvbus.services.gateway.backend import Backend
from kvbus.services.gateway.calls import Call, Name, invalid
from kvbus.services.gateway.members import Member, ServerRefusal
from kvbus.services.gateway.metrics import Metrics
from kvbus.services.gateway.output import Output
from kvbus.services.gateway.pool import Pair, Pool, Search
from kvbus.services.gateway.prefixes import Prompt
from kvbus.services.gateway.routes import SGLANG_GENERATE
from kvbus.services.gateway.tries import Tries
from kvbus.services.serving.jobs import Refusal
from kvbus.services.serving.service import until

# Long enough for every live server to have been heard from again.
_PAIR_WAIT_S = 1.5


class Dispatcher:
    """Serves calls of one room each, on the pool's servers. `backends` is by engine."""

    def __init__(
        self, pool: Pool, backends: Mapping[str, Backend], metrics: Metrics, retries: int
    ) -> None:
        self._pool = pool
        self._backends = backends
        self._metrics = metrics
        self._retries = retries
        self._attempts: set[Attempt] = set()
        self._closed: Refusal | None = None

    def close(self, refusal: Refusal) -> None:
        """Fail every call, now and from now on."""
        self._closed = refusal
        for attempt in self._attempts:
            attempt.fail(refusal)

    async def serve(self, call: Call, output: Output) -> None:
        if not call.route.generates and (served := self._pool.served_from(call.model)):
            call = replace(call.changed(model=served), model=served)
        search = Search(await self._model_of(call), call.route, Prompt(call))
        search.holder = self._pool.holders.find(search.prompt) if call.route.generates else None
        tries = Tries(call, search, output, self._metrics, self._retries)
        refusal: Refusal | None = None
        while servers := await self._find(tries):
            attempt = Attempt(tries, self._pool, is_first=refusal is None)
            try:
                return await self._run(attempt, servers)
            except ServerRefusal as error:
                if refusal and attempt.resumes and error.status == 400:  # it has outgrown a pool
                    if tries.start_over():
                        continue
                    break
                refusal = error
                if not tries.allow_another(error, attempt.servers):
                    raise
        if output.started:
            self._metrics.reused("resume", False)
        never = self._pool.why_never(search.model, call.route)
        raise refusal or never or self._pool.why_no_pair(search.model)

    async def _model_of(self, call: Call) -> str:
        """The engines' own routes need no `model`, since a server has only one."""
        lora = call.get("lora_path", Name) if call.route is SGLANG_GENERATE else None
        if model := lora or call.model:
            return model
        await until(self._pool.base_models, time.monotonic() + _PAIR_WAIT_S)
        if not (names := {m.models[0] for m in self._pool.members.values() if m.models}):
            raise self._pool.why_no_pair(None)
        if len(names) > 1:
            raise invalid(f"give a `model`: one of {', '.join(map(repr, sorted(names)))}", "model")
        return names.pop()

    async def _find(self, tries: Tries) -> Pair | Member | None:
        pool, search = self._pool, tries.search
        if found := pool.pick(search):
            return found
        if tries.start_over():
            return await self._find(tries)
        if tries.progress is not None and search.full and tries.left:  # its stream would be lost
            tries.left -= 1
            search.full.clear()
            await asyncio.sleep(_PAIR_WAIT_S)
        if not (search.full or pool.why_never(search.model, search.route)):
            await until(lambda: pool.pick(search), time.monotonic() + _PAIR_WAIT_S)
        return pool.pick(search)

    async def _run(self, attempt: Attempt, servers: Pair | Member) -> None:
        if self._closed:
            raise self._closed
        backend = self._backends[(servers.decode if isinstance(servers, Pair) else servers).engine]
        if isinstance(servers, Pair) and not backend.needs_prefill(attempt, servers.decode):
            self._metrics.skipped.inc()
            servers = servers.decode
        for member in servers if isinstance(servers, Pair) else [servers]:
            attempt.take(member)
        self._attempts.add(attempt)
        try:
            if isinstance(servers, Pair):
                await attempt.run(backend.serve(attempt, servers))
            else:
                await attempt.run(backend.pass_on(attempt, servers))
        except ServerRefusal as error:
            attempt.tries.count_failure(refusal := attempt.at_fault(error))
            raise refusal from None
        finally:
            self._attempts.remove(attempt)
            self._count(attempt)

    def _count(self, attempt: Attempt) -> None:
        for member in attempt.servers:
            if member.role == "prefill" and attempt.prefill_s is not None:
                self._metrics.prefilled(member, attempt.prefill_s)
            if member.role == "prefill" and attempt.missed_hand_off:
                self._metrics.attempted(member, "no_hand_off")
            elif attempt.output.finished and attempt.call.route.generates:
                self._metrics.attempted(member, "ok")
