"""Exact counts, so nobody else may use the stack meanwhile."""

from concurrent.futures import ThreadPoolExecutor

from tests.deploy.suite.stack import room_bytes

TRIES = 3  # the gateway's default of two retries


def test_successes_are_counted_once_on_each_side(stack):
    lengths = [1, 15, 16, 17, 255, 256, 257, 1000]
    before = stack.settled_metrics()
    with ThreadPoolExecutor(4) as clients:
        # No two begin alike, so that no decode has a page of them.
        prompts = [letter * length for letter, length in zip("ABCDEFGH", lengths, strict=True)]
        list(clients.map(stack.complete, prompts))
    new = stack.settled_metrics() - before

    assert new.sum("gateway_requests_total", status="200") == len(lengths)
    assert new.sum("gateway_retries_total") == new.sum("failures_total") == 0
    for role in stack.names:
        assert new.sum("transfers_total", role=role, outcome="success") == len(lengths)
        assert new.sum("transfer_bytes_total", role=role) == sum(map(room_bytes, lengths))
        assert new.sum("transfer_size_bytes_sum", role=role) == sum(map(room_bytes, lengths))
        for wait in ("bootstrap_wait", "queue_wait", "wire"):
            assert new.sum(f"{wait}_seconds_count", role=role) == len(lengths)


def test_failures_and_timeouts_are_counted_for_every_try(stack):
    before = stack.settled_metrics()
    with stack.changed("decode", failure_probability=1):
        assert stack.failure_of("fails").code == "injected"
    stack.time_out_a_request()
    new = stack.settled_metrics() - before

    assert new.sum("gateway_requests_total", status="503") == 2
    assert new.sum("gateway_retries_total") == 2 * (TRIES - 1)
    assert new.sum("failures_total", role="decode", code="injected") == TRIES
    assert new.sum("timeouts_total", role="decode", phase="waiting") == TRIES
    assert new.sum("transfers_total", role="decode", outcome="failed") == 2 * TRIES
    # The failed tries claim one room, which prefill may give up before it hears of the last claim.
    assert 2 * TRIES - 1 <= new.sum("transfers_total", role="prefill") <= 2 * TRIES
    assert new.sum("transfer_bytes_total", role="decode") == 0
