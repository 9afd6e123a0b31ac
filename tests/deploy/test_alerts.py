"""promtool plays series to the rules. In each story, the named alerts fire and no other does."""

import json

import pytest

from tests.deploy import files
from tests.deploy.series import BUS_UP, MINUTES, STEP_S, STEPS, steady


def rank(metric, name="d0", incarnation="a", **labels):
    role = "prefill" if name.startswith("p") else "decode"
    labels |= {"role": role, "name": name, "rank": "dp0-pp0-tp0", "incarnation": incarnation}
    return f"kvbus_{metric}{{{','.join(f'{k}={json.dumps(v)}' for k, v in labels.items())}}}"


def gateway(status):
    return f'kvbus_gateway_requests_total{{status="{status}"}}'


def server(metric, name="d0", **labels):
    labels |= {"role": "prefill" if name.startswith("p") else "decode", "server": name}
    return f"kvbus_{metric}{{{','.join(f'{k}={json.dumps(v)}' for k, v in labels.items())}}}"


def attempts(outcome, name="d0"):
    return server("gateway_server_attempts_total", name, outcome=outcome)


def prefills(**seconds):
    """Ten requests in each step, of that mean."""
    return {
        server(f"gateway_server_prefill_seconds_{part}", name): rising(10 * factor)
        for name, mean in seconds.items()
        for part, factor in (("sum", mean), ("count", 1))
    }


def rising(each_step):
    return f"0+{each_step}x{STEPS}"


def lately(seconds, value, before=0, each_step=0):
    """`value` only for the last `seconds`."""
    steps = seconds // STEP_S
    return f"{before}+0x{STEPS - steps - 1} {value}+{each_step}x{steps}"


def died(*incarnations):
    """Each stays in /metrics for two minutes, and the last goes well before the end."""
    return {rank("rank_up", incarnation=name): "1x5 0x12 stale" for name in incarnations}


SCRAPE = 'up{job="kvbus-gateway",instance="gateway:8000"}'
FAILED = rank("transfers_total", outcome="failed")
TIMEOUTS = rank("timeouts_total", phase="waiting")
AGE = rank("oldest_room_age_seconds")
ALL_RANKS = ("p0", "d0", "d1")
HEALTHY = {
    **{rank(gauge, name): steady(1) for gauge in ("rank_up", "rank_ready") for name in ALL_RANKS},
    rank("transfers_total", outcome="success"): rising(100),
    gateway(200): rising(100),
    BUS_UP: steady(1),
    SCRAPE: steady(1),
}
UNHEARD = {
    **{rank("rank_up", name): lately(90, 0, before=1) for name in ALL_RANKS},
    **{rank("rank_ready", name): f"1x{STEPS - 10} stale" for name in ALL_RANKS},
}


def unready(seconds, *names):
    return {rank("rank_ready", name): lately(seconds, 0, before=1) for name in names}


# What differs from HEALTHY, and the alerts that fire at the end.
STORIES = {
    "all is well": ({}, []),
    "nobody asks": (
        {key: steady(0) for key in [*HEALTHY, FAILED, gateway(503)] if "_total" in key},
        [],
    ),
    "no prefill is ready": (unready(90, "p0"), ["NoReadyPrefill"]),
    "no decode is ready": (unready(90, "d0", "d1"), ["NoReadyDecode"]),
    "all pause briefly": (unready(30, *ALL_RANKS), []),
    "one of two drains": (unready(120, "d0"), []),
    "one of two stays unready": (unready(360, "d0"), ["RankNotReady"]),
    "a rank dies": ({rank("rank_up"): lately(60, 0, before=1)}, ["RankSilent"]),
    "a rank misses a few reports": ({rank("rank_up"): lately(10, 0, before=1)}, []),
    "a rank dies and is replaced": ({rank("rank_up", incarnation="b"): lately(60, 0, 1)}, []),
    "a rank dies twice": (died("b", "c"), []),
    "a rank dies three times": (died("b", "c", "d"), ["RankCrashing"]),
    "a rank closes three times": (dict.fromkeys(died("b", "c", "d"), "1x5 stale"), []),
    "every rank dies": (UNHEARD, ["NoReadyPrefill", "NoReadyDecode", *["RankSilent"] * 3]),
    "metrics loses the bus": (UNHEARD | {BUS_UP: lately(90, 0, before=1)}, ["MetricsLostBus"]),
    "metrics reconnects": ({BUS_UP: lately(10, 0, before=1)}, []),
    "many rooms fail": ({FAILED: rising(6)}, ["TransfersFailing"]),
    "few rooms fail": ({FAILED: rising(5)}, []),
    "clients hang up": ({rank("transfers_total", outcome="aborted"): rising(100)}, []),
    "a room times out": ({TIMEOUTS: lately(60, 1)}, ["Timeouts"]),
    "a room timed out long ago": ({TIMEOUTS: lately(400, 1)}, []),
    "a room is stuck": ({AGE: lately(120, 0, each_step=STEP_S)}, ["RoomStuck"]),
    "rooms are slow": ({AGE: steady(50)}, []),
    "pages stay fenced": ({rank("fenced_pages"): lately(180, 8)}, ["PagesFenced"]),
    "a fence runs its course": ({rank("fenced_pages"): lately(30, 8)}, []),
    "RDMA breaks": ({rank("transport_fallbacks_total"): lately(60, 1)}, ["TransportFellBack"]),
    "RDMA broke long ago": ({rank("transport_fallbacks_total"): steady(1)}, []),
    "NATS flaps": ({rank("bus_reconnects_total"): lately(60, 4)}, ["BusUnstable"]),
    "NATS restarts once": ({rank("bus_reconnects_total"): lately(60, 1)}, []),
    "garbage keeps coming": ({rank("rejected_messages_total"): rising(1)}, ["MessagesRejected"]),
    "one message is late": ({rank("rejected_messages_total"): lately(60, 1)}, []),
    "a server dies": (
        {server(f"{whose}_up"): lately(60, 0, before=1) for whose in ("server", "gateway_server")},
        ["ServerLost"],
    ),
    "a firewall": ({server("gateway_server_up"): lately(60, 0, before=1)}, ["ServerUnreachable"]),
    "a server fails": (
        {attempts("failed"): rising(5), attempts("ok"): rising(5)},
        ["ServerFailing"],
    ),
    "a server seldom fails": ({attempts("failed"): rising(1), attempts("ok"): rising(50)}, []),
    "one prefill is slow": (prefills(p0=0.5, p1=2), ["PrefillSlow"]),
    "prompts are long": (prefills(p0=4, p1=6), []),
    "the only prefill is very slow": (prefills(p0=30), ["PrefillSlow"]),
    "a pool stays full": ({server("server_kv_usage_ratio"): lately(120, 1)}, ["PoolFull"]),
    "a pool fills for a moment": ({server("server_kv_usage_ratio"): lately(20, 1)}, []),
    "a hand-off is missing": ({attempts("no_hand_off", "p0"): lately(60, 1)}, ["HandOffMissing"]),
    "a stream hangs": (
        {server("gateway_server_silence_seconds"): lately(30, 90)},
        ["RequestsHung"],
    ),
    "answers are long": ({server("gateway_server_oldest_request_age_seconds"): steady(600)}, []),
    "requests fail": ({gateway(503): rising(6)}, ["GatewayErrors"]),
    "requests are bad": ({gateway(400): rising(50), gateway(503): rising(1)}, []),
    "the gateway is full": ({gateway(429): rising(6)}, ["GatewayOverloaded"]),
    "it is full for a moment": ({gateway(429): lately(60, 900)}, []),
    "a target is down": ({SCRAPE: lately(90, 0, before=1)}, ["ScrapeFailing"]),
    "a scrape is missed": ({SCRAPE: lately(10, 0, before=1)}, []),
}


def promtool_case(story, changes, alerts):
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{MINUTES}m",
        "exp_samples": [
            {"labels": f'{{alertname="KVBus{alert}"}}', "value": alerts.count(alert)}
            for alert in set(alerts)
        ],
    }
    series = [{"series": name, "values": values} for name, values in (HEALTHY | changes).items()]
    return {
        "name": story,
        "interval": f"{STEP_S}s",
        "input_series": series,
        "promql_expr_test": [check],
    }


def play(folder, stories):
    run(folder, [promtool_case(story, *facts) for story, facts in stories.items()])


def run(folder, cases):
    tests = {
        "rule_files": [str(files.DEPLOY / "prometheus/alerts.yml")],
        "evaluation_interval": "30s",
        "tests": cases,
    }
    (path := folder / "stories.yml").write_text(json.dumps(tests))
    files.output_of("promtool", "test", "rules", path)


def test_each_story_raises_its_alerts_and_no_others(tmp_path):
    play(tmp_path, STORIES)


def test_a_ranks_alert_names_its_server_or_else_its_instance(tmp_path):
    changes = {rank("fenced_pages", name): steady(8) for name in ("d0", "d1")}
    changes['kvbus_server_instance{role="decode",name="d0",server="gpu-7:8000"}'] = steady(1)
    case = promtool_case("named", changes, [])
    case["promql_expr_test"][0] |= {
        "expr": 'count by (server) (ALERTS{alertstate="firing"})',
        "exp_samples": [{"labels": f'{{server="{n}"}}', "value": 1} for n in ("gpu-7:8000", "d1")],
    }
    run(tmp_path, [case])


def test_promtool_notices_an_alert_that_was_not_expected(tmp_path):
    with pytest.raises(AssertionError, match="KVBusNoReadyPrefill"):
        play(tmp_path, {"wrongly quiet": (unready(90, "p0"), [])})


def test_every_alert_has_a_story_and_a_line_in_the_manual():
    rules = files.alert_rules()
    assert {f"KVBus{alert}" for _, alerts in STORIES.values() for alert in alerts} == rules.keys()
    manual = (files.ROOT / "docs/deploy.md").read_text()
    assert [name for name in rules if f"`{name.removeprefix('KVBus')}`" not in manual] == []


def test_promtool_accepts_the_configuration_and_the_rules():
    folder = files.DEPLOY / "prometheus"
    files.output_of("promtool", "check", "config", "--lint-fatal", folder / "prometheus.yml")
    files.output_of("promtool", "check", "rules", "--lint-fatal", folder / "alerts.yml")
