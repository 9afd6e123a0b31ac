"""On a GPU whose kernels run late, no block is read or written before they have."""

from types import SimpleNamespace

import pytest
import torch

from kvbus import KVPoll, KVReceiver, KVSender
from tests.engines.servers import wait_until
from tests.engines.vllm.engine import Shape
from tests.engines.vllm.layers import WrongKV
from tests.transport.device import deferred

PROMPT = range(100, 183)
PLAIN, HYBRID = Shape(blocks=17), Shape(layers="GGFGF", blocks=80)


@pytest.fixture
def on_gpu(monkeypatch):
    """Queues an engine's kernels on the deferred GPU, where none runs until `run_late`."""
    monkeypatch.setattr(deferred.gpu, "driver", SimpleNamespace(test_thread_device=lambda: 0))
    monkeypatch.setattr(torch, "get_device_module", lambda device: deferred)

    def move(engine):
        engine.launch = deferred.engine_stream.add
        for worker in engine.workers:
            worker.connector._worker._cache.device = deferred.Device.named("cuda:0")

    deferred.gpu.reset(0)
    yield move
    assert deferred.gpu.misdeeds == []


def run_late(pair, loading):
    """Runs the queued kernels once kvbus is waiting for them, or else has finished the load."""
    pair.decode.step()
    pair.prefill.step()
    assert deferred.engine_stream.queue
    receivers = list(pair.decode.workers[0].connector._worker._receivers.values())
    wait_until(
        lambda: deferred.gpu.counts["calls"] or all(r.poll() is KVPoll.Success for r in receivers),
        "kvbus to poll an event, or to finish",
    )
    deferred.engine_stream.run()
    pair.prefill.launch = pair.decode.launch = lambda kernel: kernel()
    return pair.finish(loading)


def prefills_last_kernel(engines, on_gpu):
    pair = engines(PLAIN, PLAIN)
    on_gpu(pair.prefill)
    return run_late(pair, pair.decode.add(PROMPT, pair.ticket(PROMPT)))


def an_ended_requests_kernel_on_decode(engines, on_gpu):
    pair = engines(PLAIN, PLAIN)
    on_gpu(pair.decode)
    ended = pair.decode.add(range(250), None)  # it has every block, so the load gets some of them
    pair.run_until(ended.is_finished, "the earlier request")
    return run_late(pair, pair.decode.add(PROMPT, pair.ticket(PROMPT)))


def decodes_zeroing(engines, on_gpu):
    pair = engines(HYBRID, HYBRID)
    on_gpu(pair.decode)
    return run_late(pair, pair.decode.add(PROMPT, pair.ticket(PROMPT)))


# Each case, and the call whose `ready` it needs.
CASES = [
    (prefills_last_kernel, KVSender, "send"),
    (an_ended_requests_kernel_on_decode, KVReceiver, "init"),
    (decodes_zeroing, KVReceiver, "init"),
]


@pytest.mark.parametrize("case", [case for case, *_ in CASES])
def test_a_load_comes_after_the_queued_kernels(engines, on_gpu, case):
    assert case(engines, on_gpu) == ["length"]


@pytest.mark.parametrize(("case", "handle", "method"), CASES)
def test_each_wait_is_needed(engines, on_gpu, monkeypatch, case, handle, method):
    call = getattr(handle, method)
    monkeypatch.setattr(handle, method, lambda *args, ready, **more: call(*args, **more))
    with pytest.raises(WrongKV):
        case(engines, on_gpu)
