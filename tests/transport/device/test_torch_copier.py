"""Device pools without the kernel, as on an NPU. Host memory labelled "cpu:0" takes that path."""

import pytest

import kvbus
from kvbus.transport.device import lane
from kvbus.transport.device.torch_copier import TorchCopier
from tests.support.fleet import begin, fails, grid, hand_off
from tests.support.layouts import ALL_STATE
from tests.support.oracle import AUX_BYTES
from tests.support.oracle import DEVICE as TEST_DEVICE

pytestmark = pytest.mark.xdist_group("model")  # which has torch loaded already

DEVICE = {"form": "wrapped", "device": "cpu:0"}
LARGE = {"layers": 3, "dim": 250, "page_size": 16, "pages": 100}  # rows straddle the host blocks

PAIRS = {
    "device to device": (grid(**DEVICE), grid(**DEVICE), 37),
    "shared pool to device": (grid(**LARGE), grid(**DEVICE, **LARGE), 1500),
    "device to host": (grid(**DEVICE, **LARGE), grid(tp=2, **LARGE), 1500),
    "every form and state": (
        grid(device="cpu:0", form="head-major", extras=ALL_STATE, tp=2, page_size=3),
        grid(device="cpu:0", form="fused", extras=ALL_STATE, pp=2, page_size=8),
        37,
    ),
}


@pytest.fixture(autouse=True)
def _no_kernel(monkeypatch):
    def missing(*_):
        raise ModuleNotFoundError("No module named 'triton'")

    monkeypatch.setattr("kvbus.transport.device.pool_devices.KernelCopier", missing)
    monkeypatch.setattr(lane, "BLOCK_BYTES", 4 << 20)


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("transport", ["shm", "tcp", "direct"])
def test_device_pools_and_their_aux_arrive(fleet, monkeypatch, transport, pair):
    monkeypatch.setattr("kvbus.transport.engines.fragments.MIN_FRAGMENT_BYTES", 1 << 30)
    *shapes, tokens = PAIRS[pair]
    options = {"transports": [transport], "aux_over_shm": transport != "tcp"}
    options["checksum"] = pair == "device to device"
    options["staging_bytes"] = 3 << 20  # its slots don't divide the host blocks
    options["device_bytes"] = 16 << 20
    prefill, decode = (
        fleet.start(role, name, shape, **options)
        for role, name, shape in zip(("prefill", "decode"), ("p0", "d0"), shapes, strict=True)
    )
    used = set()
    for name in ("_pack", "_unpack"):
        method = getattr(TorchCopier, name)
        monkeypatch.setattr(
            TorchCopier, name, lambda *a, m=method: (used.add(m.__name__), m(*a))[1]
        )
    hand_off(prefill, decode, tokens, chunk_pages=90, prefix=5)
    sides = zip(("_pack", "_unpack"), shapes, strict=True)
    assert used == {name for name, shape in sides if "device" in shape[0]}


@pytest.mark.gpu
@pytest.mark.parametrize("described_by", ["tensor", "pointer"])
def test_torch_tensors_with_a_readiness_event(fleet, transport, described_by):
    import torch

    device = TEST_DEVICE
    layout = kvbus.KVLayout.attention(
        layers=2, kv_heads=4, head_dim=128, dtype="bfloat16", page_size=16
    )

    def pool(kv, aux):
        def described(tensor, kind, layer):
            owner = tensor if described_by == "tensor" else None
            where = tensor.data_ptr(), tensor.shape, tensor.dtype
            return kvbus.Buffer.from_address(*where, kind, layer, device=device, owner=owner)

        buffers = [described(kv[n], "kv"[n // 2], n % 2) for n in range(4)]
        return kvbus.KVPool.wrap(layout, kv=buffers, aux=[described(aux, "aux", 0)])

    source, target = (torch.zeros(4, 200, 16, 4, 128, device=device).bfloat16() for _ in range(2))
    source_aux, target_aux = (torch.zeros(4, 5, dtype=torch.int64, device=device) for _ in range(2))
    options = {"transports": [transport]}
    sender = fleet.manager("prefill", "p0", pool(source, source_aux), **options).sender(1)
    receiver = fleet.manager("decode", "d0", pool(target, target_aux), **options).receiver("p0", 1)
    here, there = (torch.randperm(200, device=device)[:150] for _ in range(2))
    backend = torch.get_device_module(device)
    backend.synchronize()
    receiver.init(there, 150 * 16, 3)
    source.normal_()
    source_aux[1] = 7
    computed = backend.Event()
    computed.record()
    sender.init(150 * 16, 1)
    sender.send(here, ready=computed)
    assert (receiver.wait(60), receiver.error) == (kvbus.KVPoll.Success, None)
    expected = torch.zeros_like(target)
    expected[:, there] = source[:, here]
    assert torch.equal(target, expected)
    assert target_aux.sum(1).tolist() == [0, 0, 0, 35]


def test_memory_that_torch_cannot_address_is_refused_at_start(fleet):
    layout = kvbus.KVLayout.mla(layers=1, latent_dim=8, dtype="uint8", page_size=1)
    buffer = kvbus.Buffer.from_address(4096, (2, 1, 8), "uint8", "latent", 0, device="warp:0")
    with pytest.raises(kvbus.KVBusError, match="torch can't address memory on warp:0"):
        fleet.manager("prefill", "p0", kvbus.KVPool.wrap(layout, kv=[buffer]))


def test_a_device_error_fails_the_room_and_not_the_rank(fleet, monkeypatch):
    def fail_on_aux(self, span, first, data):
        if len(data) == AUX_BYTES:
            raise RuntimeError("CUDA out of memory")
        scatter(self, span, first, data)

    scatter = TorchCopier._scatter
    prefill, decode = fleet.pair(grid(**DEVICE), transports=["tcp"], aux_over_shm=False)
    with monkeypatch.context() as patch:
        patch.setattr(TorchCopier, "_scatter", fail_on_aux)
        fails(begin(prefill, decode), "transport", ["CUDA out of memory"], decode, prefill)
    hand_off(prefill, decode)
