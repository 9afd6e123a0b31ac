"""The metrics service's own writer, against prometheus_client's, and over HTTP."""

import gzip
import math
import urllib.request

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.growth.reports import MadeUpRank
from kvbus.observability import catalog
from kvbus.observability.cluster import Cluster
from tests.support.host import PATIENCE_S, until
from tests.support.served import Samples


@pytest.mark.parametrize("sum_ranks", [False, True])
def test_it_says_what_prometheus_client_would(sum_ranks):
    cluster, registry = Cluster(60, sum_ranks=sum_ranks), CollectorRegistry()
    registry.register(cluster)
    cluster.hear(b"nonsense")
    for tp, name in enumerate(["d0", "d0", 'a"b\\n\n\\', "é{},= #"]):
        rank = MadeUpRank("decode", name, tp)
        cluster.hear(rank.report())
        rank.hand_off(10**tp)
        rank.add(catalog.PASSED_OVER, 1, "shm", name)
        rank.add(catalog.OLDEST, (1e-9, 1e22, math.inf, 0.1)[tp])
        rank.add(catalog.PEERS, 1, "too", "many")
        rank.add("kvbus_of_a_later_release", 1)
        cluster.hear(rank.report())
    ours, theirs = (
        list(text_string_to_metric_families(text.decode()))
        for text in (cluster.text(), generate_latest(registry))
    )
    assert ours == theirs
    assert all(family.samples for family in ours)


@pytest.mark.long
def test_a_scraper_that_takes_gzip_gets_under_a_quarter_of_the_bytes(fleet, site):
    service = site.serve("metrics").wait_until_ready()
    fleet.pair(metrics_interval=0.1)
    until(lambda: service.scrape()(catalog.UP) == 2)
    headers = {"Accept": "application/openmetrics-text,text/plain", "Accept-Encoding": "gzip"}
    request = urllib.request.Request(f"{service.url}/metrics", headers=headers)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(request, timeout=PATIENCE_S) as response:
        assert response.headers["Content-Encoding"] == "gzip"
        assert response.headers["Content-Type"].startswith("text/plain")
        text = gzip.decompress(sent := response.read())
    assert len(sent) < len(text) / 4
    assert Samples(text.decode())(catalog.UP) == 2
