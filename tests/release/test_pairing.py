"""Ranks of each released commit pair with today's, in both directions, as in a rolling upgrade."""

import itertools
import json
import secrets
import subprocess
from pathlib import Path

import pytest

from kvbus.protocol.pairing import QUIET_AFTER_S
from tests.release import trees

# One group, so that the processes start once.
pytestmark = [pytest.mark.long, pytest.mark.xdist_group("release-pairing")]

MIB = 1 << 20
WIDE = {"layers": 1, "heads": 8, "dim": 128}  # 2 KiB a token in each of K and V
PATHS = {
    "shm, allocated": ("allocated", {"transports": ["shm"]}),
    "shm, rings": ("wrapped", {"transports": ["shm"]}),
    "tcp": ("wrapped", {"transports": ["tcp"], "aux_over_shm": False}),
    "tcp, aux over shm": ("allocated", {"transports": ["tcp"]}),
    "direct": ("wrapped", {"transports": ["direct"], "staging_bytes": MIB}),
}
_rooms = itertools.count(1)


class Ranks:
    """Calls rank_process.py, which runs the code of `tree`."""

    def __init__(self, tree, release):
        self.tree = tree
        command = trees.python_in(tree, "rank_process.py", release)
        self._process = subprocess.Popen(**command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def call(self, method, *arguments):
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, f"the ranks of {self.tree} died, with status {self._process.wait()}"
        answer = json.loads(line)
        assert "error" not in answer, f"{method} failed in {self.tree}: {answer['error']}"
        return answer["value"]

    def stop(self):
        with self._process:
            self._process.kill()


class Pair:
    def __init__(self, prefill, decode, nats_url):
        self.prefill, self.decode = prefill, decode
        self._bus = {"nats": nats_url, "cluster": secrets.token_hex(4)}

    def start(self, role, shape, options, *, both=False):
        shapes = [{**shape, "tp": tp} for tp in range(shape.get("tp_size", 1))]
        ranks = getattr(self, role)
        ranks.call(
            "start",
            "both" if both and ranks.tree == trees.TODAY else role,
            role,
            shapes,
            {**self._bus, **options},
        )

    def open(self, tokens, prefix=0):
        room = next(_rooms)
        self.decode.call("wipe")
        self.prefill.call("open", room)
        self.decode.call("open", room, "prefill")
        self.decode.call("init", room, tokens, prefix)
        return room

    def outcomes(self, room):
        return self.decode.call("wait", room), self.prefill.call("wait", room)

    def hand_off(self, transport, tokens, prefix=0, chunk_pages=1 << 30):
        """Returns the bytes received. `wrong` compares whole pools and their aux, byte for byte."""
        room = self.open(tokens, prefix)
        self.prefill.call("send", room, tokens, chunk_pages)
        received, sent = self.outcomes(room)
        for rank in received + sent:
            assert (rank["state"], rank["error"], rank["wrong"]) == ("Success", None, [])
            assert rank["transport"] == transport
        nbytes = sum(rank["bytes"] for rank in received)
        assert nbytes == sum(rank["bytes"] for rank in sent)
        return nbytes

    def fails(self, room, code, words):
        for rank in itertools.chain(*self.outcomes(room)):
            assert (rank["state"], rank["code"]) == ("Failed", code), rank
            assert words in rank["error"]


@pytest.fixture(scope="module", params=trees.RELEASED)
def old_and_new(request):
    release = trees.released(request.param)
    both = Ranks(release, release), Ranks(trees.TODAY, release)
    yield both
    for ranks in both:
        ranks.stop()


@pytest.fixture(params=["old to new", "new to old"])
def pair(request, old_and_new, nats):
    yield Pair(*old_and_new[:: 1 if request.param == "old to new" else -1], nats.url)
    # Checked last, since a module that is imported late could come from the installed kvbus.
    for ranks in old_and_new:
        ranks.call("close")
        strays = [f for f in ranks.call("code_files") if not Path(f).is_relative_to(ranks.tree)]
        assert strays == [], f"a rank of {ranks.tree} ran other code"


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("source", "target", "checksum"),
    [
        ({}, {}, None),
        ({"page_size": 4, "tp_size": 2}, {"page_size": 7}, "prefill"),
        ({"page_size": 16}, {"page_size": 4, "tp_size": 2}, "decode"),
    ],
    ids=["alike", "TP2 to TP1, prefill asks for sums", "TP1 to TP2, decode asks for sums"],
)
def test_every_byte_and_the_aux_arrive(pair, path, source, target, checksum):
    form, options = PATHS[path]
    for role, shape in (("prefill", source), ("decode", target)):
        pair.start(role, {**shape, "form": form}, {**options, "checksum": checksum == role})
    (transport,) = options["transports"]
    assert pair.hand_off(transport, 37, chunk_pages=2) > pair.hand_off(transport, 37, prefix=16)


@pytest.mark.parametrize("path", ["shm, allocated", "tcp", "direct"])
def test_a_rank_of_role_both_is_an_ordinary_peer_to_a_released_one(pair, path):
    form, options = PATHS[path]
    for role, size in (("prefill", 4), ("decode", 7)):
        pair.start(role, {"form": form, "page_size": size}, options, both=True)
    assert pair.hand_off(options["transports"][0], 37)


@pytest.mark.parametrize("path", ["shm, allocated", "shm, rings", "tcp"])
def test_a_room_of_many_megabytes_arrives(pair, path):
    form, options = PATHS[path]
    pair.start("prefill", {**WIDE, "form": form, "page_size": 16, "pages": 160}, options)
    pair.start("decode", {**WIDE, "form": form, "page_size": 64, "pages": 40}, options)
    assert pair.hand_off(options["transports"][0], 2500) > 9 * MIB


@pytest.mark.parametrize("stagings", [(MIB, 3 * MIB), (3 * MIB, MIB)], ids=["1 to 3", "3 to 1"])
@pytest.mark.parametrize("way", ["in place", "packed"])
def test_an_engine_moves_a_room_larger_than_either_staging(pair, way, stagings):
    pages = [(640, 2), (768, 2)] if way == "in place" else [(1, 1100), (2, 550)]
    for role, (size, count), staging in zip(("prefill", "decode"), pages, stagings, strict=True):
        options = {"transports": ["direct"], "staging_bytes": staging, "checksum": True}
        pair.start(role, {**WIDE, "page_size": size, "pages": count}, options)
    pair.prefill.call("engine_writes")
    nbytes = pair.hand_off("direct", 1000)
    assert nbytes > max(stagings)
    writes = pair.prefill.call("engine_writes")
    if way == "in place":
        assert max(writes) > min(stagings)  # so that write can't have gone through both
    else:
        assert nbytes / len(writes) > 8 << 10  # a page is 2 KiB


@pytest.mark.parametrize("asks", ["prefill", "decode"])
def test_the_checksum_finds_a_flipped_bit(pair, asks):
    for role in ("prefill", "decode"):
        pair.start(role, {}, {**PATHS["direct"][1], "checksum": role == asks})
    pair.hand_off("direct", 37)
    room = pair.open(37)
    pair.prefill.call("corrupt_next_engine_write")
    pair.prefill.call("send", room, 37)
    pair.fails(room, "corrupt", "")


@pytest.mark.parametrize("path", ["shm, allocated", "shm, rings", "tcp", "direct"])
def test_an_aborts_reason_crosses_each_way_and_the_pairing_lives_on(pair, path):
    form, options = PATHS[path]
    for role in ("prefill", "decode"):
        pair.start(role, {"form": form}, options)
    for aborts in (pair.prefill, pair.decode):
        room = pair.open(37)
        pair.prefill.call("send", room, 37, 2, 1)  # the first chunk alone
        pair.decode.call("reach_bytes", room)
        aborts.call("abort", room, f"the client of room {room} left")
        pair.fails(room, "aborted", f"the client of room {room} left")
    pair.hand_off(options["transports"][0], 37)


def test_a_released_rank_gets_heartbeats_from_an_idle_one_of_today(pair):
    for role in ("prefill", "decode"):
        pair.start(role, {}, {"transports": ["tcp"], "peer_timeout": 2})
    pair.hand_off("tcp", 37)
    # A room that needs no pairing, and ends after a quiet peer would have been given up.
    pair.decode.call("open", 0, "nobody", {"timeout": QUIET_AFTER_S + 4})
    assert pair.decode.call("wait", 0)[0]["code"] == "bootstrap_timeout"
    assert pair.prefill.call("peers") == pair.decode.call("peers") == 1


def test_a_missing_commit_is_named():
    with pytest.raises(AssertionError, match="commit 0000000 is not in this checkout"):
        trees.released("0000000")
