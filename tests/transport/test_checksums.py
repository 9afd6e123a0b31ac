"""The opt-in checksum."""

import itertools

import numpy as np
import pytest

from kvbus.transport import copy
from kvbus.transport.copy.span import Span
from tests.support.fleet import begin, fails, grid, hand_off
from tests.support.layouts import PAIRS

UNEQUAL = ["heads that no TP divides", "pages of 3 to 7", "all state, and all sizes differ"]


@pytest.mark.parametrize("pair", UNEQUAL)
@pytest.mark.parametrize("transport", ["shm", "tcp", "direct"])
def test_it_holds_across_unequal_layouts(fleet, transport, pair):
    options = {"transports": [transport], "aux_over_shm": transport != "tcp"}
    prefill = fleet.start("prefill", "p0", PAIRS[pair][0], **options)
    decode = fleet.start("decode", "d0", PAIRS[pair][1], checksum=True, **options)
    hand_off(prefill, decode, 48, prefix=20)


@pytest.mark.parametrize("asks", ["prefill", "decode", "nobody"])
def test_a_bit_flipped_on_the_way_fails_its_room_alone(fleet, valve, asks):
    prefill = fleet.start("prefill", "p0", checksum=asks == "prefill", **valve.prefill_options)
    decode = fleet.start("decode", "d0", grid(page_size=7), checksum=asks == "decode")
    hand_off(prefill, decode)
    valve.flip_at = 500
    room = begin(prefill, decode)
    if asks == "nobody":
        assert decode.wait(room)[0]["wrong"]
    else:
        fails(room, "corrupt", ["over tcp", "checksums differ"], prefill, decode)
    hand_off(prefill, decode)


def test_it_sees_any_flipped_bit_and_swapped_rows_but_not_where_it_was_cut():
    data = np.random.default_rng(0).integers(0, 256, 6 * 43, np.uint8)
    places = np.array([[data.size, 5]])

    def checksum(array, *cuts):
        edges = [0, *cuts, array.size]
        sums = [
            copy.checksum(Span.flat(array), places, *part) for part in itertools.pairwise(edges)
        ]
        return tuple(sum(column) % (1 << 64) for column in zip(*sums, strict=True))

    true = checksum(data)
    assert all(checksum(data, cut) == true for cut in range(1, data.size))
    for bit in np.eye(8 * data.size, dtype=np.uint8):
        assert checksum(data ^ np.packbits(bit)) != true
    assert checksum(data.reshape(6, 43)[[4, 1, 2, 3, 0, 5]].ravel()) != true
