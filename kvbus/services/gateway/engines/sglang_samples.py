"""Has a long prompt computed once for all of its samples.

They can't share a room, since an SGLang decode takes its first token from there. So they follow the
first sample to its prefill, and find the prompt in that server's prefix cache.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

from kvbus.services.gateway.attempt import Attempt
from kvbus.services.gateway.members import Member
from kvbus.services.gateway.pool import Pair, fits
from kvbus.services.gateway.prefixes import Match

_FEWEST_TOKENS = 256  # a shorter prompt is computed again sooner than it is waited for


@contextlib.asynccontextmanager
async def in_turn(attempt: Attempt, pair: Pair) -> AsyncIterator[Pair]:
    """The pair to use. The others wait for the first sample's `computed`, or its block's end."""
    samples, search = attempt.call.samples if attempt.is_first else None, attempt.search
    if samples is None or search.prompt.tokens_after(Match(0, 0)) < _FEWEST_TOKENS:
        yield pair
    elif samples.shared is None:
        samples.shared = asyncio.Future()
        try:
            yield pair
        finally:
            computed(attempt, None)
    else:
        first = await asyncio.shield(samples.shared)
        usable = isinstance(first, Member) and search.takes(first)
        prefill = first if usable and fits(first, pair.decode, search.model) else pair.prefill
        attempt.swap(pair.prefill, prefill)
        yield Pair(prefill, pair.decode)


def computed(attempt: Attempt, prefill: Member | None) -> None:
    """`prefill` has the prompt now. With None, each sample keeps its own pair."""
    samples = attempt.call.samples
    if samples and samples.shared and not samples.shared.done():
        samples.shared.set_result(prefill)
