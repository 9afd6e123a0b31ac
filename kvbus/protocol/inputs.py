"""A caller's `init` and `send`, checked on the caller's thread and turned into plain values.

A mistake raises UsageError and changes nothing.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from kvbus import limits
from kvbus.errors import UsageError
from kvbus.layout.indices import IndexReader, check_distinct, check_within
from kvbus.layout.model import check_range
from kvbus.layout.moves import Pages, pages_for
from kvbus.layout.spec import AUX, KV, PoolSpec

# Polled until it is true, and must not block. None means that there is nothing to wait for.
Readiness = Callable[[], bool] | None


class Target(NamedTuple):
    """Where a receiver wants a room."""

    lists: dict[str, Pages]
    tokens: range  # from the cached prefix to the end
    whole_pages: bool
    is_ready: Readiness = None

    @property
    def prefix_tokens(self) -> int:
        return self.tokens.start

    @property
    def state_counts(self) -> dict[str, int]:
        return {name: len(pages) for name, pages in self.lists.items() if name not in (KV, AUX)}


class Chunk(NamedTuple):
    """One call of `send`: some tokens of some layers."""

    pages: Pages
    tokens: range  # to the end of its last page
    layers: range
    follows: int  # where these layers' previous chunk ended
    covered: int  # how far every layer has now been sent; -1 while some layer has had no send
    state: dict[str, Pages]
    is_ready: Readiness
    last: bool | None


class ArgumentChecks:
    """Checks callers' page lists, aux slots and state against what the pool has."""

    def __init__(self, pool: PoolSpec) -> None:
        self.page_size = pool.page_size
        self.layers = pool.layer_range
        self._capacity = pool.capacity()
        self._states = sorted(self._capacity.keys() - {KV, AUX})
        self._opaque = any(spec.index == KV and not spec.per_token for spec in pool.buffers)

    def target(
        self,
        pages: Any,
        num_tokens: Any,
        aux_index: Any,
        prefix_tokens: Any,
        state: Any,
        ready: Any,
    ) -> Target:
        listed = self.pages(reader := IndexReader(), pages)
        room_for = len(listed) * self.page_size
        tokens = self.tokens("num_tokens", room_for if num_tokens is None else num_tokens)
        if (needed := pages_for(tokens, self.page_size)) != len(listed):
            raise UsageError(
                f"{tokens} tokens fill {needed} pages of {self.page_size}, "
                f"but {len(listed)} were given"
            )
        prefix = self.tokens("prefix_tokens", prefix_tokens)
        if prefix > tokens:
            raise UsageError(f"prefix_tokens is {prefix}, but there are only {tokens} tokens")
        if prefix < tokens:
            self.check_boundary("prefix_tokens", prefix)
            reader.check(check_distinct, "page", listed[prefix // self.page_size :])
        lists = self.state(reader, state)
        self.check_all_state(lists)
        for name, indices in lists.items():
            reader.check(check_distinct, f"state {name!r} index", indices)
        lists = {KV: listed, **lists, **self.aux(aux_index)}
        return Target(lists, range(prefix, tokens), num_tokens is None, _gate(reader, ready))

    def tokens(self, what: str, count: Any) -> int:
        return limits.integer(what, count, 0, limits.TOKENS_PER_ROOM)

    def pages(self, reader: IndexReader, pages: Any) -> Pages:
        listed = reader.read("pages", pages)
        if KV in self._capacity:  # a PP stage may hold nothing but state
            reader.check(check_within, "page", listed, self._capacity[KV])
        return listed

    def aux(self, aux_index: Any) -> dict[str, Pages]:
        if aux_index is None:
            return {}
        slot, slots = limits.integer("aux_index", aux_index), self._capacity.get(AUX, 0)
        if slot >= slots:
            raise UsageError(f"aux_index {slot} is out of range: the pool has {slots} aux slots")
        return {AUX: np.array([slot], np.int64)}

    def state(self, reader: IndexReader, state: Any) -> dict[str, Pages]:
        if state is None:
            return {}
        if not isinstance(state, Mapping):
            raise UsageError(f"state must map names to indices, not be a {type(state).__name__}")
        lists = {}
        for name, indices in state.items():
            if name not in self._states:
                raise UsageError(f"the pool has no state {name!r}; it has {self._states}")
            lists[name] = reader.read(f"state {name!r}", indices)
            reader.check(check_within, f"state {name!r} index", lists[name], self._capacity[name])
        return lists

    def check_all_state(self, lists: Mapping[str, Pages]) -> None:
        for name in self._states:
            if name not in lists:
                raise UsageError(f"the pool has state {name!r}, so `state` must give its indices")

    def check_boundary(self, what: str, token: int) -> None:
        if self._opaque and token % self.page_size:
            raise UsageError(
                f"{what} is {token}, but opaque pages of {self.page_size} tokens can't be split"
            )


class Chunker:
    """Places a sender's chunks among the room's tokens and layers."""

    def __init__(self, checks: ArgumentChecks, num_tokens: Any) -> None:
        self._checks = checks
        self.num_tokens = None if num_tokens is None else checks.tokens("num_tokens", num_tokens)
        self._ends = [-1] * len(checks.layers)
        self._state: dict[str, Pages] = {}
        self._finished = False

    def cut(self, pages: Any, start: Any, layers: Any, state: Any, ready: Any, last: Any) -> Chunk:
        checks = self._checks
        if self._finished:
            raise UsageError("the room's last chunk has already been sent")
        listed = checks.pages(reader := IndexReader(), pages)
        layers = self._layers(layers)
        mine = slice(layers.start - checks.layers.start, layers.stop - checks.layers.start)
        follows = max(0, *self._ends[mine])
        if max(0, min(self._ends[mine])) != follows:
            raise UsageError(f"the layers of {layers} have been sent up to different tokens")
        tokens = self._tokens(len(listed), follows, start)

        ends = self._ends.copy()
        ends[mine] = [tokens.stop if len(listed) else follows] * len(layers)
        state = {**self._state, **checks.state(reader, state)}
        last = None if last is None else bool(last)
        complete = self.num_tokens is not None and min(ends) >= self.num_tokens
        if finished := (complete if last is None else last):
            checks.check_all_state(state)
        chunk = Chunk(listed, tokens, layers, follows, min(ends), state, _gate(reader, ready), last)
        self._ends, self._state, self._finished = ends, state, finished
        return chunk

    def _layers(self, layers: Any) -> range:
        held = self._checks.layers
        if layers is None:
            return held
        wanted = check_range("layers", layers)
        if wanted.start < held.start or wanted.stop > held.stop:
            raise UsageError(f"layers is {wanted}, but this rank holds {held}")
        return wanted

    def _tokens(self, pages: int, follows: int, start: Any) -> range:
        checks, size = self._checks, self._checks.page_size
        first = follows if start is None else checks.tokens("start", start)
        if not pages:
            return range(first, first)
        if first < follows:
            raise UsageError(f"start is {first}, but tokens up to {follows} were already sent")
        checks.check_boundary("start", first)
        end_page = first // size + pages
        total = limits.TOKENS_PER_ROOM if self.num_tokens is None else self.num_tokens
        if end_page > pages_for(total, size):
            bound = f"the limit of {total}" if self.num_tokens is None else f"the room's {total}"
            raise UsageError(
                f"too many pages: {bound} tokens fill {pages_for(total, size)} pages of {size}, "
                f"and this chunk ends at page {end_page}"
            )
        return range(first, end_page * size)


def _gate(reader: IndexReader, ready: Any) -> Readiness:
    """Open once the call's lists have come from their device, and its `ready` has fired."""
    fired = _readiness(ready)
    if not reader.pending:
        return fired
    return lambda: reader.arrived() and (fired is None or fired())


def _readiness(ready: Any) -> Readiness:
    """A non-blocking test for a CUDA event, a threading.Event, a future or a plain function."""
    if ready is None:
        return None
    for method in ("query", "is_set"):
        if callable(getattr(ready, method, None)):
            return getattr(ready, method)  # type: ignore[no-any-return]
    if hasattr(ready, "done"):

        def succeeded() -> bool:
            if not ready.done():
                return False
            # The pages of a failed computation must not be sent. torch's futures say `value`.
            (getattr(ready, "result", None) or ready.value)()
            return True

        return succeeded
    if callable(ready) and not inspect.iscoroutinefunction(ready):
        return ready  # type: ignore[no-any-return]
    raise UsageError(
        "ready must have query(), is_set() or done(), or be a plain function, "
        f"not {type(ready).__name__}"
    )
