"""No byte moves before SGLang's queued kernels, on a GPU whose work runs only when told to.

Each case also runs with its wait taken out, and must then end with wrong bytes.
"""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvbus import KVPoll
from kvbus.integrations.sglang import versions
from tests.engines.servers import wait_until
from tests.engines.sglang import caches
from tests.engines.sglang.ranks import Request, Side, new_req, reach
from tests.transport.device import deferred
from tests.transport.device.deferred import engine_stream, gpu


@pytest.fixture(autouse=True)
def late_gpu(monkeypatch):
    gpu.reset(seed=0)
    monkeypatch.setattr(gpu, "driver", SimpleNamespace(test_thread_device=lambda: 0))


def finish(request, stream, waits):
    """Runs the stream once kvbus has had every chance to go ahead of it, and checks the bytes."""
    if waits:
        polls = gpu.counts["calls"] + 20
        wait_until(lambda: gpu.counts["calls"] > polls, "kvbus to poll the event")
        assert not any(
            s.get_transfer_metric().transfer_total_bytes for s in request.senders.values()
        )
    else:
        reach(KVPoll.Success, *request.handles)
    stream.run()
    with contextlib.nullcontext() if waits else pytest.raises(AssertionError, match="not equal"):
        request.check()


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("late", ["forward", "schedule"])
def test_nothing_lands_before_decodes_queued_kernels(lab, late, waits):
    request = Request(lab.start("prefill"), lab.start("decode"))
    ((rank, receiver),) = request.receivers.items()
    streams = {"forward": deferred.Stream(), "schedule": engine_stream}
    rank.manager.scheduler.forward_stream = streams["forward"]
    rank.manager.scheduler.device_module = deferred
    streams[late].add(rank.cache.k_buffer[0].zero_)  # for the pages' last owner
    streams[late].add(lambda: rank.cache.k_buffer[0].view(torch.uint8).fill_(caches.CANARY))
    if waits:
        receiver.note_queued_kernels()
    request.give_pages()
    request.send(wait=False)
    finish(request, streams[late], waits)


@pytest.mark.parametrize("waits", [True, False])
def test_nothing_is_read_before_prefills_queued_kernels(lab, monkeypatch, waits):
    request = Request(lab.start("prefill"), lab.start("decode"))
    ((rank, sender),) = request.senders.items()
    forward, compute = deferred.Stream(), rank.contents.compute

    def queue_forward(*args, **kwargs):
        forward.add(lambda: compute(*args, **kwargs))
        if waits:
            setattr(sender, versions.WAIT_EVENT, forward.record_event())

    monkeypatch.setattr(rank.contents, "compute", queue_forward)
    request.give_pages()
    request.send(chunk_pages=100)
    finish(request, forward, waits)


class Pinned(deferred.Tensor):
    """A list that SGLang has begun to copy from the GPU. Until then it holds stale numbers."""

    def __init__(self, indices):
        indices = np.ravel(indices)
        super().__init__(np.arange(len(indices)), deferred.Device("cpu", None))
        engine_stream.add(lambda: np.copyto(self.array, indices))

    def is_pinned(self):
        return True

    def reshape(self, shape):
        return self

    def cpu(self):
        return self.array


@pytest.mark.parametrize("waits", [True, False])
def test_page_and_state_lists_are_not_read_before_they_reach_the_host(lab, monkeypatch, waits):
    side = Side(caches.gated_delta)
    request = Request(lab.start("prefill", side), lab.start("decode", side))
    ((rank, sender),) = request.senders.items()
    assert not sender.supports_host_tensor_indices  # SGLang can pin memory only beside a GPU
    monkeypatch.setattr(rank.manager, "device", "cuda:0")
    assert rank.open(rank.manager.bus.name, new_req(1, [0])).supports_host_tensor_indices
    monkeypatch.setattr(torch, "as_tensor", lambda given: given)
    monkeypatch.setattr(torch, "get_device_module", lambda device: deferred)
    send = sender.send

    def send_pinned(pages, state):
        lists = Pinned(pages), state and [[Pinned(rows)] for rows in state]
        send(*lists, indices_event=engine_stream.record_event() if waits else None)

    sender.send = send_pinned
    request.give_pages()
    request.send()
    finish(request, engine_stream, waits)
