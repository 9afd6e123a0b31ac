"""The alerts and the dashboard, on what the metrics service serves with and without sum_ranks."""

import json
import re
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import pytest

from benchmarks.growth.reports import MadeUpRank
from kvbus.observability import catalog, cluster
from tests.deploy import files
from tests.deploy.series import BUS_UP, MINUTES, STEP_S, STEPS, steady

TP = 4
DEAD = None  # in place of a metric: the rank stops reporting
RESTART = "restart"
RECONNECTS = catalog.HEALTH_COUNTERS["bus_reconnects"]

# Each event is (seconds before the end, decode's rank, metric, amount, labels...).
STORIES = {
    "all is well": ([], []),
    "a rank dies": ([(100, 2, DEAD)], ["RankSilent"]),
    "a rank restarts long after a timeout": (
        [(600, 1, catalog.TIMEOUTS, 1, "waiting"), (200, 1, RESTART)],
        [],
    ),
    "a rank keeps crashing": ([(s, 1, RESTART) for s in (600, 400, 200)], ["RankCrashing"]),
    "a rank stays unready": ([(400, 3, catalog.READY, -1)], ["RankNotReady"]),
    "NATS restarts once": ([(60, tp, RECONNECTS, 1) for tp in range(TP)], []),
    "a rank keeps losing NATS": ([(60, 0, RECONNECTS, 4)], ["BusUnstable"]),
    "rooms are slow": ([(120, tp, catalog.OLDEST, 50) for tp in range(TP)], []),
    "everything goes wrong": (
        [
            (200, 0, catalog.TRANSFERS, 100, "failed", "tcp"),
            (200, 0, catalog.FAILURES, 100, "mismatch"),
            (60, 1, catalog.TIMEOUTS, 1, "waiting"),
            (120, 2, catalog.OLDEST, 70),
            (120, 1, catalog.REUSED_BYTES, 4096, "migration", "received"),
            (120, 1, catalog.REUSED_TOKENS, 16, "migration", "received"),
            *((120, tp, catalog.PASSED_OVER, 1, "shm", "why") for tp in range(TP)),
            (200, 3, catalog.FENCED_PAGES, 8),
            (60, 3, catalog.HEALTH_COUNTERS["transport_fallbacks"], 1),
            *(
                (s, 0, catalog.HEALTH_COUNTERS["rejected_messages"], 1)
                for s in range(0, 600, STEP_S)
            ),
        ],
        [
            "TransfersFailing",
            "Timeouts",
            "RoomStuck",
            "PagesFenced",
            "TransportFellBack",
            "MessagesRejected",
        ],
    ),
}


def scraped(events, sum_ranks):
    """promtool's input: a scrape at each step, of a real Cluster that hears two busy instances."""
    prefill = [MadeUpRank("prefill", "p0", tp, STEP_S) for tp in range(TP)]
    decode = {tp: MadeUpRank("decode", "d0", tp, STEP_S) for tp in range(TP)}
    service, values = cluster.Cluster(120, sum_ranks=sum_ranks), defaultdict(dict)
    for step in range(STEPS + 1):
        for seconds, tp, metric, *change in events:
            if seconds != (STEPS - step) * STEP_S:
                continue
            if metric is DEAD:
                del decode[tp]
            elif metric == RESTART:
                decode[tp] = MadeUpRank("decode", "d0", tp, STEP_S)
            else:
                decode[tp].add(metric, *change)
        clock = SimpleNamespace(monotonic=lambda step=step: step * STEP_S)
        with mock.patch.object(cluster, "time", clock):
            for rank in (*prefill, *decode.values()):
                rank.hand_off()
                service.hear(rank.report())
            service.forget_departed()
            samples = [sample for family in service.collect() for sample in family.samples]
        for sample in samples:
            labels = {**sample.labels, "summed": str(sum_ranks)}.items()
            name = f"{sample.name}{{{','.join(f'{k}={json.dumps(v)}' for k, v in labels)}}}"
            values[name][step] = repr(sample.value)
    return [
        {"series": name, "values": " ".join(seen.get(n, "stale") for n in range(STEPS + 1))}
        for name, seen in values.items()
    ]


def check(folder, series, expected):
    """`expected` has each query's values at the end, by their labels."""
    checks = [
        {
            "expr": query,
            "eval_time": f"{MINUTES}m",
            "exp_samples": [{"labels": labels, "value": value} for labels, value in found.items()],
        }
        for query, found in expected.items()
    ]
    series = [*series, {"series": BUS_UP, "values": steady(1)}]
    tests = {
        "rule_files": [str(files.DEPLOY / "prometheus/alerts.yml")],
        "evaluation_interval": "30s",
        "tests": [{"interval": f"{STEP_S}s", "input_series": series, "promql_expr_test": checks}],
    }
    (path := folder / "tests.yml").write_text(json.dumps(tests))
    files.output_of("promtool", "test", "rules", path)


@pytest.mark.parametrize("sum_ranks", [False, True])
@pytest.mark.parametrize("story", STORIES)
def test_the_same_alerts_fire_in_both_modes(tmp_path, story, sum_ranks):
    events, alerts = STORIES[story]
    firing = 'count by (alertname, name) (ALERTS{alertstate="firing"})'
    named = {f'{{alertname="KVBus{alert}", name="d0"}}': 1 for alert in alerts}
    check(tmp_path, scraped(events, sum_ranks), {firing: named})


def test_every_panel_shows_the_same_in_both_modes(tmp_path):
    events, expected = STORIES["everything goes wrong"][0], {}
    for _, query in files.dashboard_queries():
        if not re.search("kvbus_(gateway|server)", query):
            braced = re.sub(r"(kvbus_\w+)\b(?!{)", r"\1{}", query)
            apart, summed = (
                re.sub(r"(kvbus_\w+){", rf'\1{{summed="{mode}",', braced) for mode in (False, True)
            )
            equal = f"count(abs(({apart}) - ({summed})) <= 1e-9 * ({apart}))"
            expected[f"{equal} / count(({apart}) or ({summed}))"] = {"{}": 1}
    assert len(expected) > 20
    check(tmp_path, scraped(events, False) + scraped(events, True), expected)


@pytest.mark.parametrize("sum_ranks", [False, True])
def test_promtool_accepts_the_text(sum_ranks):
    service = cluster.Cluster(120, sum_ranks=sum_ranks)
    service.hear(MadeUpRank("decode", 'd"0\n\\é', 0).report())
    text = service.text()
    assert b"kvbus_rank_up{" in text
    files.output_of("promtool", "check", "metrics", input=text.decode())
