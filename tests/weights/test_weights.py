"""Offers and their receivers, over a real nats-server."""

import dataclasses
import logging
import signal
import socket
import threading

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import kvbus
from kvbus import control, weights
from kvbus.tools.local.child import Child
from kvbus.tools.local.nats_server import NatsServer
from kvbus.weights import Offer, Shard, Source, TensorInfo, messages, plan
from kvbus.weights.tensors import Offered
from tests.support.fleet import BRISK
from tests.weights.trainer import drawn


@pytest.fixture
def offer(fleet):
    def start(tensors, name="step", **options):
        return fleet.enter_context(Offer(name, tensors, **{**fleet.options, **options}))

    return start


@pytest.fixture
def source(fleet):
    def start(name="step", **options):
        return fleet.enter_context(Source(name, **{**fleet.options, **options}))

    return start


@pytest.fixture
def moved(monkeypatch):
    """The sizes of all that offers in this process pack."""
    sizes, pack = [], Offered.pack

    def counting(self, box, first, target):
        sizes.append(target.size)
        pack(self, box, first, target)

    monkeypatch.setattr(Offered, "pack", counting)
    return sizes


def same(got, expected):
    return (got.shape, got.dtype, got.tobytes()) == (
        expected.shape,
        expected.dtype,
        expected.tobytes(),
    )


def failure(call, *args):
    with pytest.raises(kvbus.TransferError) as raised:
        call(*args)
    return raised.value.code, str(raised.value)


@pytest.mark.parametrize("transport", ["shm", "tcp", "direct"])
def test_tensors_of_any_form_arrive_on_each_transport(offer, source, transport, caplog):
    tensors = {
        "over two rooms": drawn(0, messages.ROOM_BYTES // 16384 + 7, 4099),
        "transposed": drawn(1, 300, 70).T,
        "reversed": drawn(2, 5, 7, 3)[::-1, ::2],
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 4), np.float16),
        "odd.bytes *>": np.arange(13, dtype=np.int8),
        "complex": np.array([1 + 2j], np.complex64),
        "flags": np.array([True, False]),
    }
    caplog.set_level(logging.INFO, "kvbus")
    offer(tensors, "step 9.*", transports=[transport])
    receiver = source("step 9.*", transports=[transport])
    assert list(receiver.tensors.items()) == [
        (name, TensorInfo(array.shape, array.dtype.name)) for name, array in tensors.items()
    ]
    got = receiver.fetch()
    assert [name for name in tensors if not same(got[name], tensors[name])] == []
    assert f"over {transport}" in caplog.text


def test_only_the_slices_move(offer, source, moved):
    whole = drawn(0, 64, 512, 6)
    offer({"w": whole, "other": drawn(1, 1000)})
    indices = [np.s_[16:32], np.s_[:, 128:256], np.s_[-3:, :, 1:2], np.s_[5:5]]
    got = source().fetch_slices([("w", index) for index in indices])
    assert all(same(array, whole[index]) for array, index in zip(got, indices, strict=True))
    assert sum(moved) == sum(array.nbytes for array in got)


def test_thousands_of_tensors_fit_the_smallest_nats_messages(server_binary):
    tensors = {f"experts.{number}.weight": drawn(number, 3, 5) for number in range(2000)}
    with (
        NatsServer(server_binary, "max_payload: 16384") as server,
        Offer("step", tensors, nats=server.url),
        Source("step", nats=server.url) as receiver,
    ):
        got = receiver.fetch()
    assert list(got) == list(tensors)
    assert all(same(got[name], tensors[name]) for name in tensors)


def test_more_receivers_than_slots_each_get_their_shard(offer, source, threads):
    whole = drawn(0, 512, 12 * 256)
    offer({"w": whole})

    def pull(rank):
        index = np.s_[:, 256 * rank : 256 * (rank + 1)]
        return same(source().fetch_slices([("w", index)])[0], whole[index])

    assert all(threads.map(pull, range(12)))


def test_shards_of_several_ranks_are_cut_anew(offer, source, moved):
    rows, columns, copied = drawn(0, 100, 2048), drawn(1, 64, 90), drawn(2, 7)
    for rank, (low, high) in enumerate([(0, 50), (50, 90), (90, 100)]):
        tensors = {
            "rows": Shard(rows[low:high], rows.shape, (low, 0)),
            "columns": Shard(columns[:, low:high], columns.shape, (0, low)),
            "copied": copied,
            f"stage {rank}": np.array([rank]),
        }
        offer(tensors, rank=rank, ranks=3)
    wanted = [
        ("rows", np.s_[:, 1024:]),
        ("columns", np.s_[8:, 40:60]),
        ("copied", ()),
        ("stage 2", ()),
    ]
    got = source().fetch_slices(wanted)
    assert all(map(same, got, [rows[:, 1024:], columns[8:, 40:60], copied, np.array([2])]))
    assert sum(moved) == sum(array.nbytes for array in got)


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (Shard(np.zeros(3), [8], [5]), "overlap, or leave a part of it out"),
        (Shard(np.zeros(5), [8], [3]), "overlap, or leave a part of it out"),
        (Shard(np.zeros(4, np.float32), [8], [4]), "float32"),
    ],
)
def test_shards_that_make_no_whole_are_refused(offer, source, second, words):
    offer({"w": Shard(np.zeros(4), [8], [0])}, ranks=2)
    offer({"w": second}, rank=1, ranks=2)
    code, reason = failure(source)
    assert (code, words in reason, "'w'" in reason) == ("incompatible", True, True)


def test_an_engines_own_format_goes_rank_to_rank(offer, source):
    for rank in range(2):
        offer({"qkv": np.full(3, rank)}, rank=rank, ranks=2, format="engine tp2")
    for rank in range(2):
        assert source(format="engine tp2", rank=rank).fetch()["qkv"].tolist() == [rank] * 3
    for other in (None, "engine tp4"):
        code, reason = failure(lambda other=other: source(format=other))
        assert (code, "in the format 'engine tp2'" in reason) == ("incompatible", True)


@hypothesis.given(st.data())
@hypothesis.settings(max_examples=60)
def test_any_plan_fills_its_boxes_within_the_limits(data):
    shape = data.draw(st.lists(st.integers(1, 9), max_size=3))
    whole = drawn(0, *shape, 150)
    tensor = Offered("w", whole)
    ends = [st.lists(st.integers(0, size), min_size=2, max_size=2) for size in whole.shape]
    wanted = data.draw(st.lists(st.tuples(*[end.map(sorted).map(tuple) for end in ends])))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"PAGE_BYTES": 128, "ROOM_BYTES": 512, "REQUEST_BYTES": 60}.items():
            patch.setattr(plan, name, value)
        planned = plan.Plan(plan.Catalog({0: [tensor.entry]}), [("w", box) for box in wanted])
    block, pages = planned.block.reshape(-1), []
    for room in planned.rooms:
        assert room.request_bytes <= 60
        pages += range(room.page, room.page + -(-(room.runs[-1].at + room.runs[-1].nbytes) // 128))
        for run in room.runs:
            assert run.at + run.nbytes <= 512
            tensor.pack(run.box, run.first, block[128 * room.page + run.at :][: run.nbytes])
    assert len(set(pages)) == len(pages)
    for array, box in zip(planned.arrays(), wanted, strict=True):
        assert same(array, whole[tuple(slice(*pair) for pair in box)])


def test_a_flipped_bit_fails_the_fetch_and_the_next_is_whole(offer, source, valve):
    options = valve.prefill_options
    whole = drawn(0, 1000, 100)
    with pytest.MonkeyPatch.context() as patch:  # the valve needs the port that offers ignore
        resolve = weights.endpoint.resolve
        patch.setattr(
            weights.endpoint,
            "resolve",
            lambda given: dataclasses.replace(resolve(given), port=valve.port),
        )
        offer({"w": whole}, checksum=False, **options)
    receiver = source()
    valve.flip_at = 5000
    code, reason = failure(receiver.fetch)
    assert (code, "'step'" in reason, "checksums differ" in reason) == ("corrupt", True, True)
    assert same(receiver.fetch()["w"], whole)


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_sender_that_dies_or_freezes_halfway_is_named(fleet, source, threads, number):
    options = {**fleet.options, **BRISK}
    arguments = {"name": "step", "shape": [messages.ROOM_BYTES], "options": options}
    with Child("trainer", "tests.weights.trainer:Trainer", arguments) as trainer:
        trainer.ready()
        assert trainer.call("stall_at_byte", messages.ROOM_BYTES) == "armed"
        fetch = threads.submit(failure, source(**BRISK).fetch)
        assert trainer.result() == "stalled"
        trainer.signal(number)
        code, reason = fetch.result(30)
        trainer.signal(signal.SIGKILL)
    assert code in ("peer_lost", "transport")
    assert reason.startswith("can't fetch the weights 'step': ")


@pytest.mark.long
def test_a_senders_memory_does_not_grow_with_what_it_sends(fleet, source, threads):
    shape = [24, messages.ROOM_BYTES // 4]
    arguments = {"name": "step", "shape": shape, "options": fleet.options, "repeated": True}
    with Child("trainer", "tests.weights.trainer:Trainer", arguments) as trainer:
        trainer.ready()
        before, row = trainer.call("peak_bytes"), drawn(0, shape[1])

        def pull(rank):
            [half] = source().fetch_slices([("w", np.s_[12 * rank : 12 * (rank + 1)])])
            return all(same(each, row) for each in half)

        assert all(threads.map(pull, range(2)))
        assert trainer.call("peak_bytes") - before < 9 * messages.ROOM_BYTES


def test_an_offer_that_has_gone_or_changed_is_named(offer, source):
    assert "nobody offers that name in cluster" in failure(source)[1]
    first = offer({"w": np.zeros(3)})
    with pytest.raises(kvbus.UsageError, match="already running"):
        offer({"w": np.ones(3)})
    receiver = source(peer_timeout=0.3)
    first.close()
    assert failure(receiver.fetch)[0] == "peer_lost"
    offer({"w": np.ones(3)})
    code, reason = failure(receiver.fetch)
    assert (code, "offered anew" in reason) == ("mismatch", True)
    assert source().fetch()["w"].tolist() == [1, 1, 1]


def test_a_tensor_that_changes_on_offer_fails_the_fetch(offer, source):
    offer({"w": (weight := np.zeros((70, 90))).T})
    receiver = source()
    weight += 1
    code, reason = failure(receiver.fetch)
    assert (code, "'w' was changed while it was on offer" in reason) == ("aborted", True)


def test_the_far_end_of_a_tensor_beyond_all_memory_can_be_fetched(offer, source):
    row = drawn(0, 1 << 10)
    offer({"w": np.broadcast_to(row, (1 << 48, 1 << 10))})
    receiver = source()
    assert same(receiver.fetch_slices([("w", np.s_[-2:])])[0], np.stack([row, row]))
    with pytest.raises(kvbus.KVBusError, match=f"can't allocate {1 << 60} bytes"):
        receiver.fetch()


def test_a_stalled_fetch_ends_at_its_timeout_or_when_closed(offer, source, threads, monkeypatch):
    reached, go = threading.Semaphore(0), threading.Event()
    monkeypatch.setattr(Offered, "pack", lambda *_: (reached.release(), go.wait(30)))
    offer({"w": np.zeros(3)})
    receiver = source()
    fetch = threads.submit(receiver.fetch)
    assert reached.acquire(timeout=30)
    receiver.close()
    assert "was closed" in str(fetch.exception(30))
    assert failure(lambda: source(timeout=0.5).fetch())[0] == "waiting_timeout"
    go.set()


def test_mistakes_name_the_tensor(offer, source):
    for value, words in [
        ([1.0], "it is a list"),
        (np.array(["text"]), "unknown dtype"),
        (np.zeros(2, ">f4"), "unknown dtype"),
        (Shard(np.zeros(4), [6], [3]), "is not within"),
        (Shard(np.zeros(4), [6, 1], [0, 0]), "is not within"),
    ]:
        with pytest.raises(kvbus.UsageError, match=f"can't offer 'w': .*{words}"):
            offer({"w": value})
    offer({"weight": np.zeros((4, 2))})
    receiver = source()
    for wanted, words in [
        (("wieght", ()), "no tensor 'wieght'; did you mean 'weight'"),
        (("weight", np.s_[:5]), r"'weight' has shape \(4, 2\)"),
        (("weight", np.s_[::2]), "slices of step 1"),
        (("weight", np.s_[:, :, :]), "up to 2 slices"),
    ]:
        with pytest.raises(kvbus.UsageError, match=words):
            receiver.fetch_slices([wanted])


def test_it_is_no_rank_of_the_fleet_and_leaves_nothing(fleet, monkeypatch):
    """Under the variables of an engine whose own rank has taken their ports."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for option in ("PORT", "RANK_METRICS_PORT"):
            monkeypatch.setenv(f"KVBUS_{option}", str(taken.getsockname()[1]))
        monkeypatch.setenv("KVBUS_FAILURE_PROBABILITY", "1")
        options = {**fleet.options, "drain_on_sigterm": True}
        handler, before = signal.getsignal(signal.SIGTERM), set(threading.enumerate())
        with Offer("step", {"w": np.ones(3)}, **options), Source("step", **options) as receiver:
            assert receiver.fetch()["w"].tolist() == [1, 1, 1]
            assert signal.getsignal(signal.SIGTERM) is handler
            with control.Client(nats=options["nats"], cluster=options["cluster"]) as client:
                assert client.survey(control.Loads(), 0.2).replies == ()
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive(), thread.name


@pytest.mark.long
def test_torch_tensors_keep_their_dtypes(offer, source):
    import torch

    values = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    kinds = [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bool]
    tensors = {str(kind): values.to(kind).T for kind in kinds}
    tensors["parameter"], tensors["scalar"] = torch.nn.Parameter(values), torch.tensor(3).bfloat16()
    offer(tensors)
    receiver = source()
    for name, got in receiver.fetch(as_torch=True).items():
        assert got.dtype == tensors[name].dtype
        assert torch.equal(got.float(), tensors[name].float())
    assert receiver.fetch("torch.bfloat16")["torch.bfloat16"].dtype == np.uint16

    tensors["parameter"].grad = torch.ones_like(values)
    torch.optim.AdamW([tensors["parameter"]], fused=True).step()  # which torch counts as no write
    assert "'parameter' was changed while it was on offer" in failure(receiver.fetch)[1]


@pytest.mark.long
def test_the_dtensors_of_a_real_group_make_a_whole(fleet, source, tmp_path):
    shared = {"store": str(tmp_path / "store"), "options": fleet.options}
    kind = "tests.weights.trainer:ShardedTrainer"
    for rank in [
        fleet.enter_context(Child("trainer", kind, {"rank": r, **shared})) for r in (0, 1)
    ]:
        rank.ready()
    whole, got = np.arange(35, dtype=np.float32).reshape(5, 7), source().fetch()
    assert same(got.pop("one row"), whole[:1])
    assert [name for name in got if same(got[name], whole)] == ["rows", "columns", "copied"]


@pytest.mark.long
def test_a_gpus_way_of_packing_gives_the_same_bytes(offer, source, monkeypatch):
    """Host tensors, taken for a GPU's, and so sliced and copied by torch."""
    import torch

    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    whole = torch.randn(1031, 33, 129).bfloat16().transpose(0, 2)
    assert offer({"w": whole, "scalar": whole[0, 0, 0]})._tensors[0].gpu is not None
    part, scalar = source().fetch_slices([("w", np.s_[3:, 1:]), ("scalar", ())], as_torch=True)
    assert torch.equal(part, whole[3:, 1:])
    assert torch.equal(scalar, whole[0, 0, 0])
