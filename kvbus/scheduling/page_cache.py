"""A pool's pages, with those of ended requests kept for later ones that begin alike."""

from __future__ import annotations

import hashlib
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kvbus import limits
from kvbus.errors import UsageError
from kvbus.layout.indices import as_indices, check_distinct
from kvbus.layout.moves import Pages, pages_for
from kvbus.scheduling.pages import PageAllocator


class CachedPages(NamedTuple):
    """Pages from token 0 on. The first `cached_tokens` hold their KV, and must not be written."""

    pages: Pages
    cached_tokens: int


class PageCache:
    """Hands out the numbers below `pages`, and knows which hold what. Safe across threads.

    A whole page is known by a digest of its tokens, all the tokens before them, and a `scope`. The
    scope is a tuple of all else that the KV depends on, such as the weights version, the LoRA's
    digest and the request's `cache_salt`. It holds text, bytes, numbers and None.

    A page that no request uses is *held*. It goes `lease` seconds after its last use, or sooner if
    more than `max_held` are held or a request needs it: oldest first, and a sequence from its end.
    A session's pages have no lease, and go only after all others.
    """

    def __init__(
        self, pages: int, page_size: int, *, lease: float = 600.0, max_held: int | None = None
    ) -> None:
        self._allocator = PageAllocator(pages)
        self._total = self._allocator.available
        self._page_size = limits.integer("page_size", page_size, 1)
        self._lease_s = limits.seconds("lease", lease)
        self._max_held = limits.integer("max_held", pages if max_held is None else max_held)
        self._users: dict[int, int] = {}  # of each page that is in use
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._leased: OrderedDict[bytes, float] = OrderedDict()  # held with no session: until when
        self._sessions: OrderedDict[str, list[bytes]] = OrderedDict()  # least recent first
        self._pins: Counter[bytes] = Counter()
        self._lock = threading.Lock()

    @property
    def available(self) -> int:
        """How many pages no request uses. Held ones count."""
        return self._total - len(self._users)

    @property
    def held(self) -> int:
        with self._lock:
            self._make_room(0)
            return self._held

    def find(self, tokens: Any, scope: tuple[object, ...] = ()) -> CachedPages:
        """The whole pages that are cached of `tokens`, which may be none. `free` them after use."""
        keys = self._keys(tokens, scope)
        with self._lock:
            return self._use(self._known(keys), 0)

    def take(
        self, tokens: Any, scope: tuple[object, ...] = (), *, num_tokens: int | None = None
    ) -> CachedPages | None:
        """Pages for `tokens`: those that are cached, then empty ones. None if there are too few.

        A larger `num_tokens` adds pages for tokens that must not come from the cache, such as a
        prompt's last, whose logits are needed. `free` all the pages after use.
        """
        keys = self._keys(tokens, scope)
        count = limits.integer("num_tokens", num_tokens or len(tokens), len(tokens))
        with self._lock:
            known = self._known(keys)
            empty = pages_for(count, self._page_size) - len(known)
            if empty + sum(page not in self._users for page in known) > self.available:
                return None
            return self._use(known, empty)

    def keep(
        self, tokens: Any, pages: Any, scope: tuple[object, ...] = (), *, session: str | None = None
    ) -> None:
        """Say that these pages, which are in use, now hold the KV of `tokens`.

        With `session`, they take the place of what that session had.
        """
        keys, listed = list(self._keys(tokens, scope)), as_indices("pages", pages).tolist()
        check_distinct("page", np.array(listed))
        if len(listed) < len(keys):
            raise UsageError(f"{len(tokens)} tokens fill more than the {len(listed)} pages given")
        with self._lock:
            self._check_in_use(listed)
            pairs = list(zip(keys, listed, strict=False))
            for key, page in pairs:
                if self._key_of.get(page, key) != key:
                    raise UsageError(f"page {page} is cached with other tokens, or another scope")
            for key, page in pairs:
                if self._page_of.get(key, page) != page:  # another request computed the same
                    self._evict(key)
                self._page_of[key], self._key_of[page] = page, key
            if session is not None:
                self._pins.update(keys)
                self._unpin(session)
                self._sessions[session] = keys
                if len(self._sessions) > self._total:  # so many can't each have a page of its own
                    self._unpin(next(iter(self._sessions)))

    def free(self, pages: Any) -> None:
        """End one use of each page. If any is not in use, this raises and frees none."""
        check_distinct("page", listed := as_indices("pages", pages))
        with self._lock:
            self._check_in_use(listed.tolist())
            unused = []
            for page in reversed(listed.tolist()):
                self._users[page] -= 1
                if not self._users[page]:
                    del self._users[page]
                    if page in self._key_of:
                        self._lease(self._key_of[page])
                    else:
                        unused.append(page)
            self._allocator.free(unused[::-1])
            self._make_room(0)

    def session_tokens(self, session: str) -> int:
        """How many tokens' KV is kept for it."""
        return len(self._sessions.get(session, ())) * self._page_size

    def end_session(self, session: str) -> None:
        """Its pages stay under a lease, like any others."""
        with self._lock:
            self._unpin(session)

    def clear(self) -> None:
        """Forget what every page holds. Those in use stay their users'."""
        with self._lock:
            self._sessions.clear()
            self._pins.clear()
            for key in list(self._page_of):
                self._evict(key)

    @property
    def _held(self) -> int:
        return self.available - self._allocator.available

    def _keys(self, tokens: Any, scope: tuple[object, ...]) -> Iterator[bytes]:
        plain = str | bytes | int | float | None  # another object's repr may be only its address
        if not (isinstance(scope, tuple) and all(isinstance(part, plain) for part in scope)):
            raise UsageError(f"scope must be a tuple of text, bytes, numbers and None: {scope!r}")
        data, size = as_indices("tokens", tokens).tobytes(), 8 * self._page_size

        def keys(key: bytes) -> Iterator[bytes]:
            for start in range(0, len(data) - size + 1, size):
                yield (key := hashlib.sha256(key + data[start : start + size]).digest())

        return keys(hashlib.sha256(ascii(scope).encode()).digest())

    def _known(self, keys: Iterator[bytes]) -> list[int]:
        self._make_room(0)
        known = []
        for key in keys:
            if key not in self._page_of:
                break
            known.append(self._page_of[key])
        return known

    def _use(self, known: list[int], empty: int) -> CachedPages:
        for page in known:
            self._users[page] = self._users.get(page, 0) + 1
            self._leased.pop(self._key_of[page], None)
        self._make_room(empty)
        fresh = self._allocator.allocate(empty)
        assert fresh is not None
        self._users |= dict.fromkeys(fresh.tolist(), 1)
        pages = np.concatenate([np.array(known, np.int64), fresh])
        return CachedPages(pages, len(known) * self._page_size)

    def _check_in_use(self, pages: list[int]) -> None:
        for page in pages:
            if page not in self._users:
                raise UsageError(f"page {page} is not in use")

    def _lease(self, key: bytes) -> None:
        if key in self._page_of and self._page_of[key] not in self._users and not self._pins[key]:
            self._leased[key] = time.monotonic() + self._lease_s

    def _unpin(self, session: str) -> None:
        keys = self._sessions.pop(session, [])
        while keys:
            self._unpin_last(keys)

    def _unpin_last(self, keys: list[bytes]) -> None:
        key = keys.pop()
        self._pins[key] -= 1
        if not self._pins[key]:
            del self._pins[key]
            self._lease(key)

    def _shorten_a_session(self) -> None:
        """The least recent whose last page no request uses, or else any."""
        sessions = (keys for keys in self._sessions.values() if keys)
        idle = next((keys for keys in sessions if self._page_of[keys[-1]] not in self._users), None)
        self._unpin_last(idle or next(filter(None, self._sessions.values())))

    def _evict(self, key: bytes) -> None:
        del self._key_of[page := self._page_of.pop(key)]
        self._leased.pop(key, None)
        if page not in self._users:
            self._allocator.free([page])

    def _make_room(self, empty: int) -> None:
        """Drop what has expired or is over the bound, and then more until `empty` pages are."""
        now = time.monotonic()
        while self._leased and next(iter(self._leased.values())) <= now:
            self._evict(next(iter(self._leased)))
        while self._held > self._max_held or self._allocator.available < empty:
            if self._leased:
                self._evict(next(iter(self._leased)))
            else:
                self._shorten_a_session()
