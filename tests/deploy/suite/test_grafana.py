"""Only Docker has a Grafana to run these against."""

import json

from tests.deploy import files
from tests.deploy.suite.stack import endpoint, fetch
from tests.deploy.waiting import eventually


def ask(path, **query):
    return json.loads(fetch(f"{endpoint('GRAFANA')}/api/{path}", **query))


def test_the_dashboard_is_provisioned():
    shipped = files.dashboard()
    served = eventually(lambda: ask(f"dashboards/uid/{shipped['uid']}"))["dashboard"]
    assert [p["title"] for p in served["panels"]] == [p["title"] for p in shipped["panels"]]


def test_its_data_source_reaches_prometheus(stack):
    def sees_every_rank():
        answer = ask("datasources/proxy/uid/prometheus/api/v1/query", query="kvbus_rank_up")
        assert len(answer["data"]["result"]) == len(stack.everyone)

    eventually(sees_every_rank)
