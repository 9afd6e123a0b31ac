"""Seeded faults in the threads that the simulator replaces, on real ranks in child processes.

`python -m tests.faults.injection SEED...` replays seeds, and `--all` tries every fault in turn.
"""

import argparse
import contextlib
import itertools
import random
from typing import NamedTuple

from kvbus.tools.local import nats_binary
from kvbus.tools.local.nats_server import NatsServer
from tests.faults.injection_host import ACTOR, MARK, Site
from tests.support.fleet import BRISK, Fleet, Remote, grid, succeeds
from tests.support.host import until

ROOMS = 2  # in an episode, between its pairing and its teardown
TOKENS = 13
PATIENCE_S = 20.0
SIDES = ("prefill", "decode")

_SMALL = {"layers": 1, "pages": 16}
_DEVICE = {**_SMALL, "form": "wrapped", "device": "cpu:0"}
_STAGING = {"device_bytes": "16MiB"}
PATHS = {  # the pools' shape, and the managers' options
    "shm": (_SMALL, {"transports": ["shm"]}),
    "rings": ({**_SMALL, "form": "wrapped"}, {"transports": ["shm"]}),
    "tcp": (_SMALL, {"transports": ["tcp"], "checksum": True}),
    "ipc": (_DEVICE, {"transports": ["ipc"], **_STAGING}),
    "lanes": (_DEVICE, {"transports": ["tcp"], "aux_over_shm": False, **_STAGING}),
}
EFFECTS = {
    "thread": ("RuntimeError", "MemoryError", "stall"),
    "allocation": ("OSError", "MemoryError", "stall"),
    "socket": ("OSError", "MemoryError", "stall"),
    "device": ("RuntimeError", "MemoryError", "stall"),
}

_rooms = itertools.count(1000, 2)  # a bystander's room is odd


class Fault(NamedTuple):
    side: str
    site: Site
    number: int  # which of the calls at that site, from 1
    effect: str
    lasting: bool = False  # so do all later calls there, until the teardown is over

    @property
    def most_failures(self):
        return 0 if self.effect == "stall" else ROOMS if self.lasting else 1

    @property
    def holds_up_others(self):
        """A rank has one actor, and a device one stream, which all their links share."""
        return self.site.thread == ACTOR or self.site.caller.endswith("kernel_copier._launch")


def path_of(seed):
    return list(PATHS)[seed % len(PATHS)]


def processes():
    kinds = ("InjectedHost", "InjectedHost", "HalvedHost", "HalvedHost")
    return [Remote(kind=f"tests.faults.injection_host:{kind}") for kind in kinds]


class Rig(contextlib.ExitStack):
    """Prefill "p0" and decode "d0", each of which also has a bystander: "d1" and "p1"."""

    def __init__(self, url, path, remotes):
        super().__init__()
        self.path, (shape, options) = path, PATHS[path]
        self.hosts = dict(zip(SIDES, remotes[:2], strict=True))
        self.bystanders = dict(zip(SIDES, remotes[2:], strict=True))
        with contextlib.ExitStack() as undo:
            fleet = undo.enter_context(Fleet(url))
            for role in SIDES:
                for number, host in enumerate((self.hosts[role], self.bystanders[role])):
                    undo.callback(host.close)
                    fleet.start(role, f"{role[0]}{number}", grid(**shape), host, **BRISK, **options)
            for side in SIDES:
                self._finish_beside(side, self._open_beside(side))
            self._level = [host.held() for host in self.hosts.values()]
            self._census = self._take_census()
            self.push(undo.pop_all())

    def faults(self, side):
        """All that can be injected on that side."""
        return [
            Fault(side, site, number, effect, lasting)
            for site, count in self._census[side]
            for number in range(1, min(count, ROOMS) + 1)
            for effect in EFFECTS[site.kind]
            for lasting in (False, True)
            # A listener that accepts nothing can tell its peer nothing, so that has its own test.
            if not lasting or (effect == EFFECTS[site.kind][0] and site.call != "accept")
        ]

    def draw(self, seed):
        rng = random.Random(seed)
        faults = self.faults(rng.choice(SIDES))
        kind = rng.choice(sorted({fault.site.kind for fault in faults}))
        return rng.choice([fault for fault in faults if fault.site.kind == kind])

    def troubles(self):
        """Why each side is not ready, if it isn't."""
        return [reason for host in self.hosts.values() if (reason := host.health()["reason"])]

    def site(self, side, thread, caller, call):
        wanted = thread, caller, call
        (site,) = [site for site, _ in self._census[side] if site[1:] == wanted]
        return site

    def run(self, fault, while_stalled=lambda room: None):
        """Pair, hand off and unpair under the fault. Returns the errors of a room that failed."""
        self._fault, self._while_stalled = fault, while_stalled
        self._stalls, victim = fault.effect == "stall", self.hosts[fault.side]
        bystander = "d1" if fault.side == "prefill" else "p1"
        self._beside, standing = self._open_beside(fault.side), victim.pairings(bystander)
        strangers = self._strangers()
        victim.arm(*fault[1:])
        try:
            failures = [errors for _ in range(ROOMS) if (errors := self._hand_off())]
            self.unpair(fault.side)
            assert victim.fired(), "the fault never fired"
        finally:
            victim.disarm()
        assert len(failures) <= fault.most_failures, failures
        if self._beside:
            self._finish_beside(fault.side, self._beside)
        assert victim.pairings(bystander) == standing
        assert all(host.health()["alive"] for host in self.hosts.values()), self.troubles()
        assert all(MARK in reason for reason in self.troubles()), self.troubles()
        if fault.side == "prefill":
            assert self._strangers() == strangers, "a listener's own fault counted as a stranger"
        assert not self._hand_off(), "a room failed after the fault"
        self.unpair(fault.side)
        return failures[0] if failures else []

    def _take_census(self):
        census, self._stalls = {}, False
        for side, host in self.hosts.items():
            host.arm()
            for _ in range(ROOMS):
                assert not self._hand_off()
            self.unpair(side)
            host.disarm()
            census[side] = [(Site(*site), count) for site, count in host.census()]
        return census

    def _hand_off(self):
        """One room. Returns the error of each side that failed."""
        hosts = prefill, decode = self.hosts.values()
        room = self._room = next(_rooms)
        prefill.open(room)
        decode.open(room, "p0")
        decode.init(room, TOKENS)
        prefill.send(room, TOKENS, 2)

        def states():
            return [host.outcomes(room)[0]["state"] for host in hosts]

        self._until(lambda: set(states()) <= {"Success", "Failed"}, states)
        results = [host.wait(room)[0] for host in hosts]
        errors = [result["error"] for result in results if result["state"] == "Failed"]
        assert not results[1]["wrong"], "Success with wrong bytes"
        assert [result["state"] for result in results] != ["Success", "Failed"], results
        assert all(MARK in error for error in errors), errors
        for host in hosts:
            host.clear(room)
        if errors:  # a refused pairing answers for every room until it has ended
            self._until(lambda: all(fit for _, fit in self._pairings()), self._pairings)
        return errors

    @property
    def _stalled(self):
        return self._stalls and self.hosts[self._fault.side].fired()

    def _strangers(self):
        return self.hosts["prefill"].health()["counters"]["rejected_connections"]

    def _pairings(self):
        return self.hosts["prefill"].pairings("d0") + self.hosts["decode"].pairings("p0")

    def unpair(self, side):
        """End the pairing from that side. Threads, descriptors and mappings must go with it."""

        def held():
            return [host.held() for host in self.hosts.values()]

        def gone():  # decode may pair again, to tell why a room failed
            self.hosts[side].unpair("d0" if side == "prefill" else "p0")
            return held() == self._level and not self._stalled and not self._pairings()

        self._until(gone, lambda: f"{held()}, not {self._level}")
        for host in self.hosts.values():
            host.forget_failures()

    def _until(self, condition, found):
        """Meanwhile, a call that has stalled is released once the bystander's room is through."""

        def check():
            if self._stalled:
                self._stalls = False
                self._while_stalled(self._room)
                if not self._fault.holds_up_others:
                    self._finish_beside(self._fault.side, self._beside)
                    self._beside = None
                self.hosts[self._fault.side].release()
            return condition()

        try:
            until(check, timeout=PATIENCE_S)
        except AssertionError as error:
            raise AssertionError(f"{error}: {found()}") from error

    def _pair_beside(self, side):
        if side == "prefill":
            return self.hosts["prefill"], self.bystanders["decode"]
        return self.bystanders["prefill"], self.hosts["decode"]

    def _open_beside(self, side):
        (prefill, decode), room = self._pair_beside(side), next(_rooms) + 1
        prefill.open(room)
        decode.open(room, "p0" if side == "prefill" else "p1")
        decode.init(room, TOKENS)
        prefill.reach(room, "WaitingForInput")
        return room

    def _finish_beside(self, side, room):
        prefill, decode = self._pair_beside(side)
        prefill.send(room, TOKENS)
        succeeds(prefill, decode, room)


class Rigs(contextlib.ExitStack):
    """Keeps one rig from fault to fault, until another path is wanted or a check fails."""

    def __init__(self, url):
        super().__init__()
        self._url, self._rig, self._remotes = url, None, []
        self.callback(self._stop)

    @contextlib.contextmanager
    def on(self, path):
        try:
            if self._rig and self._rig.path != path:
                self._rig.close()
                self._rig = None
            self._remotes = self._remotes or processes()
            self._rig = self._rig or Rig(self._url, path, self._remotes)
            yield self._rig
        except BaseException:
            self._stop()
            raise

    def _stop(self):
        rig, remotes, self._rig, self._remotes = self._rig, self._remotes, None, []
        try:
            if rig:
                rig.close()
        finally:
            for remote in remotes:
                remote.child.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int)
    parser.add_argument("--all", nargs="+", choices=PATHS, default=[], help="on these paths")
    args, failed = parser.parse_args(), 0
    with NatsServer(nats_binary.find(print)) as nats, Rigs(nats.url) as rigs:

        def cases():
            for seed in sorted(args.seeds, key=path_of):
                with rigs.on(path_of(seed)) as rig:
                    fault = rig.draw(seed)
                yield rig.path, fault
            for path in args.all:
                with rigs.on(path) as rig:
                    faults = [fault for side in SIDES for fault in rig.faults(side)]
                yield from ((path, fault) for fault in faults)

        for path, fault in cases():
            try:
                with rigs.on(path) as rig:
                    verdict = f"ok {rig.run(fault)}"
            except Exception as error:
                verdict, failed = f"FAILED {error!r}", failed + 1
            print(path, fault.side, *fault.site, *fault[2:], verdict, flush=True)
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
