"""No write lands in pages that SGLang's own transfer queue has given away."""

import threading
from unittest import mock

import pytest
import torch.distributed
from sglang.srt.disaggregation import decode
from sglang.srt.disaggregation.decode import DecodeRequest, DecodeTransferQueue
from sglang.srt.runtime_context import get_parallel

from kvbus import KVPoll, UsageError
from kvbus.integrations.sglang.versions import SINCE_1_0
from tests.engines.servers import wait_until
from tests.engines.sglang.ranks import Request, new_req
from tests.support import direct

SWITCH = "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE"
TIMEOUT = f"{SWITCH}_TIMEOUT"


class Queue(DecodeTransferQueue):
    """Holds one request. Only the page allocator and the client are stand-ins."""

    def __init__(self, request):
        ((rank, receiver),) = request.receivers.items()
        self.freed = False
        self.told_client = mock.Mock()
        scheduler = mock.Mock(enable_decode_hicache=False)
        scheduler.output_streamer.stream_output = self.told_client
        with get_parallel().override(attn_tp_group=mock.Mock(cpu_group=None, world_size=1)):
            retirer = [mock.Mock(release=self._release_request)] if SINCE_1_0 else []
            super().__init__(mock.Mock(), rank.aux, scheduler, *retirer, mock.Mock())
        entry = DecodeRequest(new_req(request.room, [0]), receiver, metadata_buffer_index=2)
        entry.req.bootstrap_host = "prefill"
        if SINCE_1_0:
            decode.move([entry], self.queue)
        else:
            self.add(entry)

    def step(self):
        self.resolve_deferred_releases()
        if SINCE_1_0:
            self.move_transferred(mock.Mock())
        else:
            self.pop_transferred()
        return self.freed

    def _release_request(self, request, checkpoint=False):
        self.freed = True


@pytest.fixture
def start(lab):
    def start():
        request = Request(lab.start("prefill"), lab.start("decode"))
        request.give_pages()
        return request, Queue(request)

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield start
    torch.distributed.destroy_process_group()


@pytest.fixture
def mid_write(start, monkeypatch):
    """Starts a request, and holds a direct write just before it lands."""

    def mid_write():
        request, queue = start()
        direct.at_gate.clear()
        direct.gate.clear()
        request.send()
        assert direct.at_gate.wait(60)
        return request, queue

    monkeypatch.setenv("KVBUS_TRANSPORTS", "direct")
    yield mid_write
    direct.gate.set()


@pytest.mark.parametrize("cause", ["decode's abort", "prefill's abort", "a sibling's failure"])
def test_pages_are_held_until_a_direct_write_has_landed(mid_write, monkeypatch, cause):
    monkeypatch.setenv(TIMEOUT, "600")
    request, queue = mid_write()
    if cause == "a sibling's failure":  # the reduction says Failed, whatever this rank does
        monkeypatch.setenv("SGLANG_TEST_DISAGG_FAILURE_PROB", "1")
    else:
        request.handles[cause == "decode's abort"].abort()
    wait_until(lambda: queue.step() or queue.told_client.called, "the client to be told")
    assert not queue.step()
    direct.gate.set()
    wait_until(queue.step, "the pages to be freed")


def test_the_scheduler_stays_put_if_deferred_release_gives_up(mid_write, monkeypatch, caplog):
    monkeypatch.setenv("KVBUS_PEER_TIMEOUT", "2")
    monkeypatch.setenv("KVBUS_FENCE_TIMEOUT", "0.1")
    monkeypatch.setenv(TIMEOUT, "2.6")
    request, queue = mid_write()
    request.handles[1].abort()
    scheduler = threading.Thread(target=wait_until, args=(queue.step, "SGLang to give up"))
    scheduler.start()
    wait_until(lambda: "waiting for the last write" in caplog.text, "the warning")
    assert queue.freed
    assert scheduler.is_alive()
    direct.gate.set()
    scheduler.join()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_without_deferred_release_a_room_is_fenced_before_its_pages_are_reused(
    start, monkeypatch, transport
):
    monkeypatch.setenv(SWITCH, "0")
    monkeypatch.setenv("KVBUS_TRANSPORTS", transport)
    request, queue = start()
    (room,) = request.handles[1].kv_mgr.receiving.values()
    monkeypatch.setenv("SGLANG_TEST_DISAGG_FAILURE_PROB", "1")
    assert queue.step()
    assert room.poll() is KVPoll.Failed


@pytest.mark.parametrize(
    ("variable", "value", "complaint"),
    [
        (SWITCH, "0", f"{SWITCH} must be on"),
        (TIMEOUT, "26", f"{TIMEOUT} is 26 s, but a direct write may land up to 26 s"),
        ("KVBUS_FENCE_TIMEOUT", "none", "up to inf s"),
    ],
)
def test_direct_writes_need_a_deferred_release_that_outlasts_the_fence(
    lab, monkeypatch, variable, value, complaint
):
    monkeypatch.setenv(variable, value)
    lab.start("decode")
    monkeypatch.setenv("KVBUS_TRANSPORTS", "direct")
    with pytest.raises(UsageError, match=complaint):
        lab.start("decode")


def test_sglangs_defaults_allow_a_real_engine(lab, monkeypatch):
    monkeypatch.setenv("KVBUS_TRANSPORTS", "mooncake")
    monkeypatch.setenv("KVBUS_MOONCAKE_PROTOCOL", "tcp")
    senders, receivers = lab.start("prefill"), lab.start("decode")
    Request(senders, receivers).run()
    assert [link.transport for link in receivers[0].manager.bus.health().links] == ["mooncake"]
