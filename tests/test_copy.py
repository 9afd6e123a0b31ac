"""The native loop's stores, where the fuzzer's random addresses seldom go."""

import numpy as np
import pytest

from kvbus.transport import copy
from kvbus.transport.copy.span import Span

PAGE = 4096


def aligned(nbytes):
    memory = np.zeros(nbytes + PAGE, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][:nbytes]


@pytest.mark.parametrize("stores", range(copy.loop.widest_stores() + 1))
def test_a_target_at_any_offset_from_its_source_gets_just_its_bytes(stores):
    source = aligned(3 * PAGE + 7)
    source[:] = np.random.default_rng(0).integers(1, 256, source.size)
    for offset in (*range(300), PAGE - 16):
        around = aligned(5 * PAGE)
        target = around[offset:][: source.size]
        copy.loop.copy(Span.flat(target), Span.flat(source), 0, source.size, 1, stores)
        assert np.array_equal(target, source), offset
        assert np.count_nonzero(around) == source.size, offset
