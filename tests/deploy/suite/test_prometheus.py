import json
import math
import re

import pytest

from tests.deploy import files
from tests.deploy.suite.stack import endpoint, fetch
from tests.deploy.waiting import eventually

# Nothing here stalls for a whole scrape, loses a rank or has a one-sided writer.
MAY_BE_ZERO = {
    "Silent ranks",
    "Oldest room",
    "In flight",
    "Oldest request",
    "Oldest request by server",
    "Instances",
    "KV in use",
    "Longest silence",
    "Out of a gateway's reach",
    "Open rooms",
    "Pages held for fencing",
    "Bus and links",
}


def ask(path, **query):
    return json.loads(fetch(f"{endpoint('PROMETHEUS')}/api/v1/{path}", **query))["data"]


def values(query):
    return [float(series["value"][1]) for series in ask("query", query=query)["result"]]


def wait_for_a_scrape(stack):
    """It also shows that no rank is scraped twice."""
    metrics = stack.settled_metrics()

    def scraped():
        for name in ("transfers_total", "transfer_bytes_total", "gateway_requests_total"):
            assert values(f"sum(kvbus_{name})") == [metrics.sum(name)]

    eventually(scraped)


@pytest.fixture(scope="module", autouse=True)
def traffic_between_two_scrapes(stack):
    wait_for_a_scrape(stack)
    for length in (10, 100, 1000, 2000):
        list(stack.complete("x" * length, stream=True))
    stack.time_out_a_request()
    wait_for_a_scrape(stack)

    def recorded():
        assert values("kvbus:prefill_seconds")

    eventually(recorded)


def test_every_target_is_up():
    health = {
        target["labels"]["job"]: target["health"] for target in ask("targets")["activeTargets"]
    }
    assert health == {"kvbus-ranks": "up", "kvbus-gateway": "up"}


@pytest.mark.parametrize(
    ("title", "query"), [pytest.param(*pair, id=pair[0]) for pair in files.dashboard_queries()]
)
def test_a_dashboard_query_has_data(title, query):
    found = values(query)
    assert found
    assert all(math.isfinite(value) and value >= 0 for value in found)
    assert title in MAY_BE_ZERO or max(found) > 0


def test_every_legend_names_labels_that_its_query_keeps():
    legends = [
        t.get("legendFormat") for p in files.dashboard()["panels"] for t in p.get("targets", ())
    ]
    for legend, (title, query) in zip(legends, files.dashboard_queries(), strict=True):
        for series in ask("query", query=query)["result"]:
            if legend:
                assert set(re.findall(r"{{(\w+)}}", legend)) == series["metric"].keys(), title


def test_the_dashboard_opens_on_a_row_for_each_instance(stack):
    first, *_ = files.dashboard_queries()
    columns = [query for title, query in files.dashboard_queries() if title == first[0]]
    for query in columns:
        rows = [series["metric"] for series in ask("query", query=query)["result"]]
        assert sorted(row["server"] for row in rows) == sorted(stack.everyone), query
    facts = ask("query", query=columns[0])["result"][0]["metric"]
    assert (facts["url"][:7], bool(facts["host"])) == ("http://", True)


def test_the_dashboard_offers_every_instance(stack):
    (variable,) = files.dashboard()["templating"]["list"]
    metric, label = re.fullmatch(r"label_values\(([\w:]+), (\w+)\)", variable["query"]).groups()
    assert sorted(ask(f"label/{label}/values", **{"match[]": metric})) == sorted(stack.everyone)


def test_every_selector_of_every_alert_matches_real_series():
    for name, rule in files.alert_rules().items():
        selectors = re.findall(r"\b(?:kvbus[_:]\w+|up\b)(?:{.*?})?", rule["expr"])
        assert selectors, name
        assert [selector for selector in selectors if not values(selector)] == [], name


def test_real_failures_raise_their_alerts():
    def raised():
        states = {alert["labels"]["alertname"]: alert["state"] for alert in ask("alerts")["alerts"]}
        assert states.get("KVBusTimeouts") == "firing"
        assert "KVBusTransfersFailing" in states
        assert not states.keys() & {"KVBusRankSilent", "KVBusNoReadyDecode", "KVBusScrapeFailing"}

    eventually(raised)
    rules = [rule for group in ask("rules")["groups"] for rule in group["rules"]]
    assert {
        rule["name"] for rule in rules if rule["type"] == "alerting"
    } == files.alert_rules().keys()
    assert [rule["name"] for rule in rules if rule["health"] == "err"] == []
