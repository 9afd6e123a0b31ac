"""A path that fails its check is passed over for the next, and everything says why."""

import logging

import pytest
from prometheus_client import CollectorRegistry

import kvbus
from kvbus.transport.device import emulated
from kvbus.transport.device.base import Work
from kvbus.transport.device.kernel_copier import KernelCopier
from kvbus.transport.device.plans import Header, Row
from kvbus.transport.device.torch_copier import TorchCopier
from kvbus.transport.staging import Staging
from tests.support import direct
from tests.support.fleet import begin, fails, grid, hand_off
from tests.support.oracle import Bank

pytestmark = pytest.mark.xdist_group("model")  # which has torch loaded already

DEVICE = grid(form="wrapped", device="cpu:0")
SMALL = {"device_bytes": "16MiB"}


def said_why(caplog, hosts, path, words):
    """In the log, in each side's health, and in each side's metrics."""
    warnings = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert any(f"{path}: " in warning and words in warning for warning in warnings), warnings
    for host in hosts:
        (link,) = host.health().links
        assert f"{path}: " in link.passed_over
        assert words in link.passed_over
        host.managers[0].join_registry(registry := CollectorRegistry())
        (family,) = (each for each in registry.collect() if each.name == "kvbus_passed_over")
        assert any(s.labels["path"] == path and words in s.labels["reason"] for s in family.samples)


@pytest.mark.parametrize("word", [16, 8, 4, 2, 1])
def test_a_kernel_that_is_wrong_for_one_word_size_is_never_used(fleet, caplog, monkeypatch, word):
    def drop_last_word(copier, kernel, planned):
        (plan,) = planned
        rows = plan.parts[1].reshape(plan.parts[0][Header.ROUTES], Row.SIZE)
        rows[rows[:, Row.WORD_BYTES] == word, Row.END_WORD] -= 1
        return launch(copier, kernel, [plan])

    launch = KernelCopier._launch
    monkeypatch.setattr(KernelCopier, "_launch", drop_last_word)
    hosts = fleet.pair(DEVICE, **SMALL)
    assert hand_off(*hosts)[1][0]["transport"] == "shm"
    said_why(caplog, hosts, "kernel", f"wrong bytes for words of {word} bytes")
    said_why(caplog, hosts, "ipc", "it needs the copy kernel")


def test_only_one_side_lacks_the_kernel(fleet, caplog, monkeypatch):
    decode = fleet.start("decode", "d0", DEVICE, **SMALL)
    monkeypatch.delenv("TRITON_INTERPRET")
    prefill = fleet.start("prefill", "p0", DEVICE, **SMALL)
    assert hand_off(prefill, decode)[1][0]["transport"] == "shm"
    said_why(caplog, (prefill, decode), "kernel", "it needs TRITON_INTERPRET=1")
    assert "kernel: on prefill, " in decode.health().links[0].passed_over


def test_a_device_that_nothing_can_copy_is_refused_at_start(fleet, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(TorchCopier, "_unpack", lambda *_: Work())
    with pytest.raises(kvbus.KVBusError, match=r"nothing can copy memory on cpu:0.*torch: unpack"):
        fleet.start("prefill", "p0", DEVICE)


def test_a_mapping_that_shows_other_bytes_fails_the_probe(fleet, caplog, monkeypatch):
    def map_other_memory(device, fd, nbytes, identity):
        map_shared(device, fd, nbytes, identity).close()
        return device.share(nbytes)

    map_shared = emulated.EmulatedDevice.map_shared
    monkeypatch.setattr(emulated.EmulatedDevice, "map_shared", map_other_memory)
    hosts = fleet.pair(DEVICE, **SMALL)
    assert hand_off(*hosts)[1][0]["transport"] == "shm"
    said_why(caplog, hosts, "ipc", "the probe read wrong bytes")


@pytest.fixture
def _engine_misses_the_device(monkeypatch):
    def host_memory_only(writer, batch):
        if writer._theirs[batch.remote_region[0]].device == "cpu":
            copy(writer, batch)

    copy = direct._Writer._copy
    monkeypatch.setattr(direct._Writer, "_copy", host_memory_only)


@pytest.mark.usefixtures("_engine_misses_the_device")
@pytest.mark.parametrize("why", ["state in host memory", "an engine for host memory"])
def test_a_device_that_the_probe_did_not_reach_is_not_written_in_place(fleet, monkeypatch, why):
    def kv_only(bank, entry, number):
        return entry if getattr(entry, "state", None) else on_device(bank, entry, number)

    if why == "state in host memory":
        on_device = Bank._on_device
        monkeypatch.setattr(Bank, "_on_device", kv_only)
    else:
        monkeypatch.setattr(direct.DirectTransport, "memory", frozenset({"host"}))
    large_pages = {"layers": 1, "heads": 8, "dim": 128, "page_size": 16, "extras": ["mamba"]}
    hosts = fleet.pair([DEVICE[0] | large_pages], transports=["direct"], **SMALL)
    hand_off(*hosts, 64, chunk_pages=4)


def test_a_gpu_that_is_too_full_for_staging_does_without(fleet, caplog, monkeypatch):
    def out_of_memory(*_):
        raise RuntimeError("CUDA out of memory")

    monkeypatch.setattr(emulated.EmulatedDevice, "share", out_of_memory)
    hosts = fleet.pair(DEVICE)
    assert hand_off(*hosts)[1][0]["transport"] == "shm"
    said_why(caplog, hosts, "ipc", "CUDA out of memory")


@pytest.mark.usefixtures("_engine_misses_the_device")
def test_an_engine_that_cannot_reach_the_device_fails_its_probe(fleet, caplog):
    hosts = fleet.pair(DEVICE, transports=["direct", "tcp"], **SMALL)
    assert hand_off(*hosts)[1][0]["transport"] == "tcp"
    said_why(caplog, hosts, "direct", "its bytes did not arrive")


def test_rooms_leave_ipc_when_only_its_probe_works(fleet, monkeypatch):
    def out_of_resources(*_):
        raise RuntimeError("too many resources requested for launch")

    hosts = fleet.pair(DEVICE, **SMALL)
    monkeypatch.setattr(Staging, "packer", out_of_resources)
    fails(begin(*hosts), "transport", ["too many resources"], *hosts)
    assert hand_off(*hosts)[1][0]["transport"] == "shm"


@pytest.mark.parametrize(
    ("shapes", "interpret", "words"),
    [(grid(), "1", "the pool is in host memory"), (DEVICE, "0", "needs TRITON_INTERPRET=1")],
)
def test_ipc_named_where_it_cannot_work_is_an_error(fleet, monkeypatch, shapes, interpret, words):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    with pytest.raises(kvbus.KVBusError, match=f"transport 'ipc' can't be used: .*{words}"):
        fleet.start("decode", "d0", shapes, transports=["ipc"])
