import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvbus
from tests.support.host import until

A, B = list(range(10, 19)), list(range(20, 29))


def put(cache, tokens, scope=(), session=None):
    pages, _ = cache.take(tokens, scope)
    cache.keep(tokens, pages, scope, session=session)
    cache.free(pages)


def cached(cache, tokens, scope=()):
    pages, count = cache.find(tokens, scope)
    cache.free(pages)
    return count


def test_only_whole_pages_of_the_same_tokens_and_scope_match():
    put(cache := kvbus.PageCache(16, 2), A, ("v1", None))
    assert cached(cache, A + B, ("v1", None)) == 8
    assert cached(cache, [*A[:5], 0, *A[6:]], ("v1", None)) == 4
    assert cached(cache, A[2:], ("v1", None)) == 0
    assert [cached(cache, A, s) for s in [("v2", None), ("v1", "None"), ("v1",), ()]] == [0] * 4
    pages, count = cache.take(A[:7], ("v1", None), num_tokens=8)
    assert (len(pages), count) == (4, 6)


def test_held_pages_yield_oldest_first_and_from_their_end_and_sessions_last():
    cache = kvbus.PageCache(12, 2)
    put(cache, [1, 2, 3, 4], session="s")
    put(cache, A)
    put(cache, B)
    assert (cache.available, cache.held) == (12, 10)
    cache.take(range(100, 108))
    assert [cached(cache, tokens) for tokens in (A, B)] == [4, 8]
    cache.take(range(100, 112))
    assert (cached(cache, [1, 2, 3, 4]), cache.session_tokens("s")) == (4, 4)
    assert cache.take(range(100, 106)) is None
    assert (len(cache.take([100, 101]).pages), cache.session_tokens("s")) == (1, 2)


def test_a_sessions_own_next_turn_takes_from_an_idle_one_and_sessions_are_bounded():
    cache = kvbus.PageCache(8, 2)
    put(cache, A[:8], session="a")
    put(cache, B[:8], session="b")
    assert cache.take(A).cached_tokens == 8
    assert [cache.session_tokens(name) for name in "ab"] == [8, 6]
    for number in range(100):
        put(cache, B[:2], session=str(number))
    assert sum(bool(cache.session_tokens(str(number))) for number in range(100)) == 8


def test_a_lease_and_a_bound_end_what_is_held_but_a_session_has_no_lease():
    put(cache := kvbus.PageCache(16, 2, max_held=3), A)
    assert cached(cache, A) == 6
    put(cache := kvbus.PageCache(16, 2, lease=0.01), A, session="s")
    put(cache, B)
    until(lambda: cache.held == 4)
    assert (cached(cache, A), cached(cache, B)) == (8, 0)
    cache.end_session("s")
    until(lambda: cache.held == 0)


def test_mistakes_raise_and_change_nothing():
    pages, _ = (cache := kvbus.PageCache(8, 2)).take(A)
    cache.keep(A, pages)
    for words, call in {
        "is not in use": lambda: cache.free([*pages, 7]),
        "cached with other tokens": lambda: cache.keep(B, pages),
        "twice": lambda: cache.keep(A[:4], [pages[0]] * 2),
        "fill more than": lambda: cache.keep(A, pages[:2]),
        "scope must be a tuple": lambda: cache.find(A, (time,)),
        "tokens must be": lambda: cache.find("text"),
    }.items():
        with pytest.raises(kvbus.UsageError, match=words):
            call()
    assert (cache.available, cached(cache, A)) == (3, 8)


_STEP = st.tuples(
    st.sampled_from(["take", "take", "keep", "keep", "free", "free", "end", "clear"]),
    st.lists(st.integers(0, 1), max_size=8),
    st.integers(0, 5),
)


@given(st.lists(_STEP, min_size=20, max_size=50), st.integers(0, 8))
def test_a_cached_page_always_holds_its_prefix_and_no_page_is_lost(steps, most):
    cache, memory, running = kvbus.PageCache(8, 2, max_held=most), {}, []
    for action, tokens, pick in steps:
        if action == "take" and (taken := cache.take(tokens, (pick % 2,))):
            for n, page in enumerate(taken.pages.tolist()):
                content = pick % 2, tokens[: 2 * n + 2]
                if 2 * n < taken.cached_tokens:
                    assert memory[page] == content
                else:
                    assert all(page not in pages for _, pages, _ in running)
                    memory[page] = content
            running.append((tokens, taken.pages, (pick % 2,)))
        elif action == "keep" and running:
            cache.keep(*running[pick % len(running)], session=[None, "a", "b"][len(tokens) % 3])
        elif action == "free" and running:
            cache.free(running.pop(pick % len(running))[1])
        elif action in ("end", "clear"):
            cache.end_session("a") if action == "end" else cache.clear()
        assert cache.held <= most
    for _, pages, _ in running:
        cache.free(pages)
    assert sorted(cache.take(range(100, 116)).pages) == list(range(8))
