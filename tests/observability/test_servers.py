"""What the metrics service and `kvbus ps` say of servers that come, go and die."""

import json

import pytest

from kvbus import control
from kvbus.messages.addresses import public_name
from tests.support.command import kvbus
from tests.support.completions import GO, HOLD, complete
from tests.support.host import PATIENCE_S, until

LONG = "prefill-with-a-name-far-too-long-for-any-terminal-to-show-beside-the-rest.example:8000"


@pytest.mark.long
def test_a_dead_server_stays_listed_as_lost_and_one_that_leaves_does_not(site, threads):
    def ps(*flags):
        return kvbus("ps", *(f"--{name}={text}" for name, text in site.options.items()), *flags)

    def states():
        return {s.labels["server"]: s.value for s in metrics.scrape().find("kvbus_server_up")}

    metrics = site.serve("metrics")
    site.start(LONG, "d-dies", "d-leaves")
    until(lambda: states() == {LONG: 1, "d-dies": 1, "d-leaves": 1})
    [info] = metrics.scrape().find("kvbus_server_info", server="d-dies")
    assert info.labels["url"] == site.workers["d-dies"].url

    site.send(LONG, HOLD)
    aborted = threads.submit(complete, site.client())
    site.send(LONG, control.Abort(site.open_room(LONG)))
    assert "an operator aborted" in str(aborted.exception())
    assert LONG not in str(aborted.exception())
    site.send(LONG, GO)

    site.workers["d-leaves"].process.terminate()
    site.workers["d-leaves"].process.wait(PATIENCE_S)
    site.workers["d-dies"].process.kill()
    until(lambda: states() == {LONG: 1, "d-dies": 0})
    assert json.loads(ps("--json"))["lost"] == ["the server of decode 'd-dies'"]
    headings, _, live, lost, *_ = (line.split() for line in ps("--timeout=2").splitlines())
    assert live[:2] == [LONG, f"({public_name(LONG)})"]
    assert (headings[-3:], live[-3:]) == (["failed", "aborted", "LoRAs"], ["0", "1", "-"])
    assert (lost[0], lost[-1]) == ("d-dies", "lost")
