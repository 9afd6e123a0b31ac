"""The metrics service with `sum_ranks`."""

import math
import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from benchmarks.growth import scrape
from benchmarks.growth.reports import MadeUpRank
from kvbus.messages import fleet as messages
from kvbus.observability import catalog, cluster, sums
from tests.support.fleet import grid, hand_off
from tests.support.host import until
from tests.support.served import Samples

EXPIRY_S = 60
ROOMS = "kvbus_transfers_total"


class Watch:
    """A summing Cluster, on a clock that the test moves."""

    def __init__(self):
        self.now = 0.0
        self.cluster = cluster.Cluster(EXPIRY_S, sum_ranks=True)

    def step(self, *ranks, seconds=1):
        self.now += seconds
        for rank in ranks:
            self.cluster.hear(rank.report())
        self.cluster.forget_departed()
        return Samples(self.cluster.text().decode())


@pytest.fixture
def watch(monkeypatch):
    watch = Watch()
    monkeypatch.setattr(cluster, "time", SimpleNamespace(monotonic=lambda: watch.now))
    return watch


def rank(tp=0, name="d0"):
    return MadeUpRank("decode", name, tp, interval_s=1)


@pytest.mark.long
def test_the_sums_of_real_ranks_equal_their_own_series(fleet, site):
    apart, summed = site.serve("metrics"), site.serve("metrics", sum_ranks=True)
    apart.wait_until_ready(), summed.wait_until_ready()
    prefill = fleet.start("prefill", "p0", grid(tp=2), metrics_interval=0.1)
    decode = fleet.start("decode", "d0", metrics_interval=0.1)
    for tokens in (5, 37, 9):
        hand_off(prefill, decode, tokens)
    prefill.close(), decode.close()

    def final(service):
        return until(lambda: not (m := service.scrape()).find(catalog.UP) and m(ROOMS) == 9 and m)

    theirs, ours = final(apart), final(summed)
    assert {sample.name for sample in ours.all} == {sample.name for sample in theirs.all}
    for sample in ours.all:
        assert sample.value == pytest.approx(theirs(sample.name, **sample.labels)), sample
    assert [s.value for s in ours.find("kvbus_wire_seconds_count", name="p0")] == [6]


def test_a_scrape_is_under_a_quarter_of_the_size_with_four_ranks_an_instance():
    _, apart, summed = scrape.measure(ranks=40, instance_size=4, repeats=1).values()
    assert summed.text_bytes < apart.text_bytes / 4


@pytest.mark.parametrize("seed", range(3))
def test_no_counter_falls_or_miscounts_as_ranks_restart_close_and_expire(watch, seed):
    rng, ranks, rooms, highest = random.Random(seed), [rank(0), rank(1)], 0, {}
    watch.step(*ranks)
    for _ in range(40):
        for each in ranks:
            each.hand_off(count := rng.randrange(5))
            rooms += count
        m = watch.step(*ranks)
        assert m(ROOMS) == rooms
        for sample in m.all:
            if sample.name.endswith(("_total", "_bucket", "_sum", "_count")):
                key = sample.name, *sample.labels.items()
                assert sample.value >= highest.get(key, 0), sample
                highest[key] = sample.value
        for tp in rng.sample(range(2), rng.randrange(3)):
            if rng.random() < 0.5:
                watch.cluster.hear(ranks[tp].report(last=True))
            ranks[tp] = rank(tp)
        if rng.random() < 0.3:
            assert watch.step(seconds=2 * EXPIRY_S).find(ROOMS) == []
        watch.step(*ranks)


def test_what_a_rank_counted_before_it_was_first_heard_is_not_taken_for_traffic(watch):
    old = rank()
    old.hand_off(1000)
    assert watch.step(old)(ROOMS) == 0
    old.hand_off(2)
    old.add(catalog.FAILURES, 1, "other")  # a series that begins later counts from 0
    m = watch.step(old)
    assert (m(ROOMS), m(catalog.FAILURES, code="other")) == (2, 1)


def test_gauges_combine_the_live_ranks_and_a_dead_rank_is_named(watch):
    ranks = [rank(0), rank(1)]
    for each, amount in zip(ranks, (7, 3), strict=True):
        each.add(catalog.FENCED_PAGES, amount)
        each.add(catalog.OLDEST, amount)
        each.add(catalog.PASSED_OVER, 1, "shm", "why")
    m = watch.step(*ranks)
    assert (m(catalog.FENCED_PAGES), m(catalog.OLDEST), m(catalog.PASSED_OVER)) == (10, 7, 1)
    m = watch.step(ranks[1], seconds=10)
    assert (m(catalog.FENCED_PAGES), m(catalog.OLDEST)) == (3, 3)
    up = {sample.labels["rank"]: sample.value for sample in m.find(catalog.UP)}
    assert up == {"dp0-pp0-tp0": 0, "dp0-pp0-tp1": 1}


def test_a_broken_rank_neither_lowers_nor_spoils_its_instances_sums(watch):
    good, broken = rank(0), rank(1)
    watch.step(good, broken)
    for amount in (-5, math.inf, math.nan):
        broken.add(catalog.BYTES, amount, "tcp")
        watch.step(broken)
    for number in range(3):
        odd = [messages.Series(catalog.FAILURES, (f"{number}-{n}",), 0) for n in range(1000)]
        odd.append(messages.Series(catalog.WIRE, (), 1, (1,) * number))
        report = messages.decode(messages.Report, broken.report())
        watch.cluster.hear(messages.encode(replace(report, series=tuple(odd))))
    good.hand_off()
    m = watch.step(good)
    assert (m(catalog.BYTES), m(f"{catalog.WIRE}_count")) == (1 << 20, 1)
    assert len(m.find(catalog.FAILURES)) < 1024


def test_only_the_latest_departed_instances_are_remembered(watch, monkeypatch):
    monkeypatch.setattr(sums, "_MOST_DEPARTED", 1)
    for name in ("d0", "d1"):
        watch.step(only := rank(name=name))
        only.hand_off()
        watch.step(only)
    watch.step(seconds=2 * EXPIRY_S)
    m = watch.step(rank(name="d0"), rank(name="d1"))
    assert (m(ROOMS, name="d0"), m(ROOMS, name="d1")) == (0, 1)
