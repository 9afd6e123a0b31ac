import numpy as np
import pytest

from kvbus.transport import copy
from kvbus.transport.copy import _native, fallback
from kvbus.transport.copy.span import Span
from tests.fuzz import builds, loop, messages


def test_the_native_loop_is_in_use_and_agrees_with_numpy():
    assert copy.NATIVE
    loop.fuzz(_native, seed=0, rounds=300)


def test_the_portable_build_agrees_with_numpy(tmp_path):
    portable = builds.load(builds.build(tmp_path, ["-O2", "-DKVBUS_PORTABLE"]))
    assert portable.widest_stores() == 0
    loop.fuzz(portable, seed=1, rounds=100)


def test_the_numpy_loop_reads_by_route_then_row_then_head():
    pool = np.arange(3 * 2 * 2 * 2, dtype=np.uint8).reshape(3, 2, 2, 2)  # page, head, row, item
    route = [pool.ctypes.data, 8, 2, 4, 2, 2]
    packed = np.zeros(12, np.uint8)
    source = Span(np.array([route]), np.array([2, 0]), page_rows=2, first_row=1, rows=3)
    fallback.copy(Span.flat(packed), source, 1, 11, 1, 0)
    assert packed.tolist() == [0, 19, 22, 23, 0, 1, 4, 5, 2, 3, 6, 0]


@pytest.mark.parametrize(
    ("change", "stop"), [({"rows": 2}, 1), ({"page_rows": 0}, 1), ({"first_row": -1}, 1), ({}, 9)]
)
def test_the_native_loop_refuses_a_range_outside_its_span(change, stop):
    memory = np.zeros(8, np.uint8)
    with pytest.raises(ValueError, match="outside"):
        _native.copy(Span.flat(memory)._replace(**change), Span.flat(memory), 0, stop, 1, 0)


@pytest.mark.long
def test_the_loop_and_the_framing_under_asan_and_ubsan(tmp_path):
    library = builds.build(tmp_path, builds.SANITIZE)
    result = builds.run_sanitized(
        library, "loop.fuzz(native, 2, 150); print(*framing.fuzz(2, 300))"
    )
    assert result.returncode == 0, result.stderr
    written, refused = map(int, result.stdout.split())
    assert min(written, refused) > 10

    overrun = (
        "import numpy; a = numpy.zeros(5000, 'u1'); s = copy.Span.flat(a); s.table[0, 5] += 99"
    )
    result = builds.run_sanitized(
        library, f"{overrun}; copy.copy(copy.Span.scrap(5099), s, 0, 5099)"
    )
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr


@pytest.mark.parametrize("seed", range(8))
def test_garbled_messages_never_make_a_node_raise_or_a_room_hang(seed):
    assert messages.fuzz(seed) > 0
