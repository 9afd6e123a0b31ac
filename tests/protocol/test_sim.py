import pytest

from kvbus.protocol.decode_peer import DecodePeer
from kvbus.protocol.node import Node
from kvbus.protocol.pairing import BEATS_PER_TIMEOUT, Pairing
from kvbus.protocol.prefill_group import PrefillGroup
from kvbus.protocol.prefill_peer import PrefillPeer
from kvbus.protocol.receiver import ReceiverRoom
from kvbus.protocol.shared_sender import SharedSender
from tests.sim.callers import ReceiverPart, SenderPart
from tests.sim.episode import PEER_TIMEOUT_S, Episode
from tests.sim.world import Violation


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(8, 24))]
)
def test_the_promises_hold(seed):
    episode = Episode(seed).run()
    assert episode.outcomes["aborted"] > 0
    others = {"return", "migration", "claim"} if episode.both else set()
    assert set(+episode.kinds) == {"handoff", *others}


def test_a_seed_replays_exactly():
    first, again, other = (Episode(seed, 60).run().world.trace.digest() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("victim", [SenderPart, ReceiverPart])
@pytest.mark.parametrize("seed", [0, 1, 3, 6])  # with one-way ranks, so that one side survives
def test_a_silent_death_sets_error_within_the_peer_timeout_and_a_heartbeat(seed, victim):
    episode = Episode(seed)
    world, job = episode.world, episode.submit(0.0)
    for part in job.parts:
        part._send = lambda first: None  # so that the room stays open
    world.run(3 + seed / 7)
    for part in job.parts:
        if isinstance(part, victim):
            part.process.crash(host_survives=False)
    world.run(PEER_TIMEOUT_S * (1 + 1 / BEATS_PER_TIMEOUT) + 0.05)  # and a moment on the bus
    assert {part.handle.error.code for part in job.parts if part.process.alive} == {"peer_lost"}


def finds(promise, seeds, **options):
    with pytest.raises(Violation, match=promise):  # noqa: PT012
        for seed in seeds:
            Episode(seed, **options).run()


def test_it_finds_late_writes_without_local_fencing(monkeypatch):
    monkeypatch.setattr(ReceiverRoom, "_revoke", lambda self: None)
    finds("promise 2", range(0, 40, 2))


def test_it_finds_late_writes_without_one_sided_fencing(monkeypatch):
    invite = ReceiverRoom._invite

    def invite_and_forget(self, target):
        invite(self, target)
        for source in self._sources.values():
            source.exposed = False

    monkeypatch.setattr(ReceiverRoom, "_invite", invite_and_forget)
    finds("promise 2", range(1, 40, 2))


@pytest.mark.long
def test_it_finds_late_writes_without_the_fence_for_a_lost_sender(monkeypatch):
    ended = PrefillPeer._ended
    monkeypatch.setattr(PrefillPeer, "_ended", lambda self, e: (ended(self, e), self._release())[0])
    finds("promise 2", range(1, 400, 2), rooms=60, strike=0.03)


@pytest.mark.long
def test_it_finds_late_writes_without_leases(monkeypatch):
    monkeypatch.setattr(DecodePeer, "_extend_lease", lambda s: s.link and s.link.extend_lease(1e9))
    finds("promise 2", range(1, 400, 4), rooms=60, strike=0.03)


@pytest.mark.long
def test_it_finds_crossed_channels_without_pairing_ids(monkeypatch):
    def id_of_the_two_ranks(self, node, peer, pairing_id, epoch, name):
        if same := node.pairings.get(peer ^ node.incarnation):
            same.end(same._lost("it is being replaced"), tell=False)
        construct(self, node, peer, peer ^ node.incarnation, epoch, name)

    construct = Pairing.__init__
    monkeypatch.setattr(Pairing, "__init__", id_of_the_two_ranks)
    monkeypatch.setattr(Node, "draw_id", lambda self: 1)
    finds("promise", range(200))


@pytest.mark.long
def test_it_finds_a_failure_that_dies_with_its_pairing(monkeypatch):
    monkeypatch.setattr(PrefillGroup, "keep_untold", lambda *_: None)
    finds("promise 3: .* waits, though", range(1, 40), rooms=10)


def test_it_finds_a_claim_that_outlives_its_senders_pages(monkeypatch):
    def close(self, error):
        self._node.end_sharing(self._terms, error, set())

    monkeypatch.setattr(SharedSender, "_close", close)
    finds("promise 1", range(2, 60, 3))


def test_it_finds_stuck_rooms_without_repeats(monkeypatch):
    monkeypatch.setattr(Pairing, "_repeat", lambda self: None)
    finds("promise 3", range(40))
