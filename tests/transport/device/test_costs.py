"""What a room costs on the GPU, in counts. The plans are carried out by the C loop, for speed."""

import pytest

from tests.support.fleet import grid, hand_off

pytestmark = pytest.mark.xdist_group("deferred")

MIB = 1 << 20
LLAMA_8B = {"layers": 32, "heads": 8, "dim": 128, "page_size": 16}  # 128 KiB a token
LLAMA_70B = {**LLAMA_8B, "layers": 80, "heads": 1}  # one rank of TP8: 40 KiB a token
HEAD_MAJOR = {"form": "head-major"}

# Prefill's and decode's ranks, the tokens, and whether an engine writes them in place.
SHAPES = {
    "A": (LLAMA_8B, 1, 1, 512, True),
    "B": ({**LLAMA_8B, "page_size": 1}, 1, 1, 512, False),
    "C": (LLAMA_8B, 4, 1, 1024, False),
    "TP1 to TP2, token-major": (LLAMA_8B, 1, 2, 512, False),
    "Llama-8B, head-major": ({**LLAMA_8B, **HEAD_MAJOR}, 1, 1, 512, True),
    "Llama-70B at TP8": ({**LLAMA_70B, **HEAD_MAJOR}, 1, 1, 1632, False),
    "Llama-70B at TP8, pages of 1": ({**LLAMA_70B, "page_size": 1}, 1, 1, 1632, False),
}


def run_room(on_gpus, shape, **options):
    """Returns the room's bytes, and each side's counts from the end of its start."""
    model, prefill_tp, decode_tp, tokens, _ = SHAPES[shape]
    model = {**model, "pages": tokens // model["page_size"] + 1, "aux_slots": 0}
    hosts = on_gpus(grid(prefill_tp, **model), grid(decode_tp, **model), {"fast": True}, **options)
    started = [host.counts() for host in hosts]
    hand_off(*hosts, 1)  # which pairs them
    paired = [host.counts() for host in hosts]
    assert [counts["allocations"] for counts in paired] == [0, 0]
    for counts, tp in zip(started, (prefill_tp, decode_tp), strict=True):
        assert 0 < counts["allocated bytes"] <= tp * 256 * MIB
    _, received = hand_off(*hosts, tokens, chunk_pages=tokens)
    assert hosts[0].misdeeds() == hosts[1].misdeeds() == []
    return sum(result["bytes"] for result in received), [host.counts() for host in hosts]


def check_calls(nbytes, counts):
    assert counts.get("launches", 0) <= 2 * round(nbytes / (32 * MIB))
    assert counts.get("calls", 0) <= 10 * round(nbytes / (32 * MIB))
    assert counts["allocations"] == 0
    assert counts.get("most programs", 0) <= 132 // 4


@pytest.mark.long
@pytest.mark.parametrize("transport", ["ipc", "direct"])
@pytest.mark.parametrize("shape", SHAPES)
def test_pages_stay_on_the_device_for_few_calls(on_gpus, deferred_processes, shape, transport):
    nbytes, sides = run_room(on_gpus, shape, transports=[transport])
    in_place = SHAPES[shape][-1] and transport == "direct"
    for counts in sides:
        check_calls(nbytes, counts)
        assert ("launches" not in counts) == in_place
        assert "bytes through the host" not in counts
        assert counts.get("copied bytes", 0) < nbytes / 100  # the plans
    if transport == "direct":
        assert [host.registered_on() for host in deferred_processes] == [["cuda:0"], ["cuda:1"]]
        most = nbytes // (32 << 10) if in_place else nbytes // MIB  # in place, a whole page each
        assert 0 < sides[0]["engine operations"] <= most


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_host_transports_take_each_byte_through_the_host_once(on_gpus, transport):
    nbytes, sides = run_room(on_gpus, "B", transports=[transport])
    for counts in sides:
        check_calls(nbytes, counts)
        assert counts["bytes through the host"] == nbytes


@pytest.mark.parametrize("shape", ["A", "B"])
def test_an_engine_has_two_writes_in_flight(on_gpus, shape):
    model, *_, tokens, _ = SHAPES[shape]
    model = grid(**model, pages=tokens // model["page_size"] + 1, aux_slots=0)
    prefill, decode = on_gpus(model, model, {"fast": True}, transports=["direct"])
    prefill.expect_writes_in_pairs()
    hand_off(prefill, decode, tokens, chunk_pages=tokens)
    assert (prefill.counts()["pairs of writes"], prefill.misdeeds()) == (1, [])


def test_the_checksum_reads_no_page_through_the_host(on_gpus):
    hosts = on_gpus(*[grid(aux_slots=0)] * 2, {"fast": True}, checksum=True)
    hand_off(*hosts)
    for host in hosts:
        host.counts()
    hand_off(*hosts, chunk_pages=100)
    for counts in (host.counts() for host in hosts):
        assert (counts["launches"], counts.get("bytes through the host")) == (2, None)


@pytest.mark.parametrize(("share", "programs"), [("5%", 6), (0.001, 1)])
def test_device_share_bounds_the_programs(on_gpus, share, programs):
    hosts = on_gpus(*[grid(layers=8)] * 2, device_share=share)
    hand_off(*hosts, chunk_pages=100)
    assert [host.counts()["most programs"] for host in hosts] == [programs] * 2


def test_all_transports_together_keep_within_device_bytes(on_gpus):
    hosts = on_gpus(transports=["ipc", "direct", "tcp"], device_bytes="40MiB")
    for host in hosts:
        taken = host.counts()["allocated bytes"] + host.bytes_mapped("memfd:test-gpu")
        assert 32 * MIB < taken <= 40 * MIB
