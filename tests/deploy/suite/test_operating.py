"""`kvbus ps`, `why` and `ctl`, with an operator's login. A survey may miss a busy rank."""

from concurrent.futures import ThreadPoolExecutor

from kvbus import control
from tests.deploy.suite.stack import room_bytes
from tests.deploy.waiting import eventually


def test_why_takes_a_response_id_and_tells_both_sides(stack):
    completion = stack.complete("twelve bytes")

    def told():
        timeline = stack.kvbus_json("why", completion.id)
        assert timeline["verdict"].startswith(f"succeeded: {room_bytes(12):,} bytes over ")
        assert {event["rank"].split()[0] for event in timeline["events"]} == {"prefill", "decode"}

    eventually(told)


def test_a_stuck_request_is_found_explained_and_aborted(stack):
    def find():
        ranks = stack.kvbus_json("ps")["ranks"]
        assert sorted(rank["instance"] for rank in ranks) == sorted(stack.everyone)
        busy = {rank["role"]: rank for rank in ranks if rank["rooms"]["open"]}
        assert busy.keys() == {"prefill", "decode"}
        assert busy["prefill"]["rooms"]["oldest"] == busy["decode"]["rooms"]["oldest"]
        return busy["decode"]["instance"], busy["decode"]["rooms"]["oldest"]

    def explained(*phrases):
        verdict = stack.kvbus_json("why", room)["verdict"]
        assert [phrase for phrase in phrases if phrase not in verdict] == [], verdict

    before = stack.settled_metrics()
    with ThreadPoolExecutor(1) as client, stack.stalled_prefill():
        answer = client.submit(stack.failure_of, "stuck")
        decode, room = eventually(find)
        eventually(lambda: explained(f"decode '{decode}' waits", "send()"))
        assert stack.kvbus_json("ctl", decode, "abort", f"room={room}", "reason=a drill")["ok"]
        assert "a drill" in answer.result().message
    eventually(lambda: explained("failed (aborted)"))

    new = stack.settled_metrics() - before
    assert new.sum("gateway_retries_total") == 0
    for role in stack.names:
        assert new.sum("transfers_total", role=role, outcome="aborted") == 1


def test_a_drained_worker_gets_no_requests_until_it_resumes(stack):
    def served_of_four():
        before = stack.send(name, control.Loads())["traffic"]["success"]
        assert [stack.complete("four").choices[0].text for _ in range(4)] == ["four"] * 4
        return stack.send(name, control.Loads())["traffic"]["success"] - before

    def serves():
        assert served_of_four() > 0

    name = stack.names["prefill"][0]
    try:
        assert stack.kvbus_json("ctl", name, "drain")["ok"]
        assert served_of_four() == 0
    finally:
        stack.send(name, control.Resume())
    eventually(serves)
