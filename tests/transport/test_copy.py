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


@pytest.mark.parametrize("stores", range(copy.loop.widest_stores() + 1))
@pytest.mark.parametrize("item", [100, 512, 1152, 40_000])
@pytest.mark.parametrize("offset", [0, 16, 2048])
def test_a_block_copied_in_strands_arrives_whatever_their_phases(stores, item, offset):
    def span(memory, pages):
        return Span(np.array([[memory.ctypes.data, item, 0, 0, 1, item]]), pages, 1, 0, count)

    rng, count = np.random.default_rng(0), 900_000 // item
    source, target = aligned(count * item), aligned(offset + count * item)[offset:]
    source[:] = rng.integers(1, 256, source.size)
    ours, theirs = rng.permutation(count), rng.permutation(count)
    copy.loop.copy(span(target, ours), span(source, theirs), 3, source.size - 5, 1, stores)
    expected = source.reshape(count, item)[theirs].ravel()
    expected[:3] = expected[-5:] = 0
    assert np.array_equal(target.reshape(count, item)[ours].ravel(), expected)
