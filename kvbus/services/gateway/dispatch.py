"""Finds servers for a call, and tries others until one answers."""

from __future__ import annotations

import logging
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
from kvbus.services.serving.jobs import Refusal
from kvbus.services.serving.service import until

log = logging.getLogger("kvbus")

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
        paused: set[Member] = set()
        retries = self._retries
        refusal: Refusal | None = None

        def may_move() -> bool:
            """Only once: if its own long step is the stall, it would stall every server in turn."""
            return retries > 0 and not search.tried and self._pick(search) is not None

        while servers := await self._find(search):
            attempt = Attempt(call, search, output, may_move)
            try:
                return await self._run(attempt, servers)
            except ServerRefusal as error:
                refusal = error
                if output.started or error.code == "aborted":
                    raise
                # In these two cases it never began, so they cost no retry.
                if error.code == "unavailable" and error.member not in paused:
                    paused.add(error.member)  # it may be back soon, as from a weights update
                    continue
                if error.status == 429 or error.code == "unavailable":
                    search.full.add(error.member)
                    continue
                if error.status < 500 or not retries:
                    raise
            retries -= 1
            search.tried.update(attempt.servers)
            self._metrics.retries.inc()
            facts = {"room": output.room, "code": refusal.code, "request_id": call.request_id}
            log.warning("trying another pair: %s", refusal, extra=facts)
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

    def _pick(self, search: Search) -> Pair | Member | None:
        return self._pool.pick(search) if search.route.generates else self._pool.pick_one(search)

    async def _find(self, search: Search) -> Pair | Member | None:
        if found := self._pick(search):
            return found
        if not (search.full or self._pool.why_never(search.model, search.route)):
            await until(lambda: self._pick(search), time.monotonic() + _PAIR_WAIT_S)
        return self._pick(search)

    async def _run(self, attempt: Attempt, servers: Pair | Member) -> None:
        if self._closed:
            raise self._closed
        backend = self._backends[(servers.decode if isinstance(servers, Pair) else servers).engine]
        if isinstance(servers, Pair) and not backend.needs_prefill(attempt, servers.decode):
            self._metrics.skipped.inc()
            servers = servers.decode
        for member in servers if isinstance(servers, Pair) else [servers]:
            attempt.take(member)
            if attempt.call.route.generates:
                self._pool.note(member, attempt.search)
        self._attempts.add(attempt)
        try:
            if isinstance(servers, Pair):
                await attempt.run(backend.serve(attempt, servers))
            else:
                await attempt.run(backend.pass_on(attempt, servers))
        except ServerRefusal as error:
            raise self._count_failure(attempt.at_fault(error)) from None
        finally:
            self._attempts.remove(attempt)
            self._count(attempt)

    def _count_failure(self, refusal: ServerRefusal) -> ServerRefusal:
        if refusal.status == 429:
            self._metrics.attempted(refusal.member, "full")
        elif refusal.status >= 500 and refusal.code not in ("unavailable", "aborted"):
            self._metrics.attempted(refusal.member, "failed")
        return refusal

    def _count(self, attempt: Attempt) -> None:
        for member in attempt.servers:
            if member.role == "prefill" and attempt.prefill_s is not None:
                self._metrics.prefilled(member, attempt.prefill_s)
            if member.role == "prefill" and attempt.missed_hand_off:
                self._metrics.attempted(member, "no_hand_off")
            elif attempt.output.finished and attempt.call.route.generates:
                self._metrics.attempted(member, "ok")
