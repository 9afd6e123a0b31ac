"""The workers' commands, weights, LoRAs, memory, chunks and sampling."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import safetensors.numpy

import kvbus
from kvbus import control
from kvbus.control.weights_update import next_version
from kvbus.messages import arguments
from kvbus.messages.commands import name_of
from kvbus.messages.fleet import Order
from kvbus.services import devices
from kvbus.services.serving.jobs import DecodeJob, PrefillJob, Refusal, Sampling
from kvbus.services.serving.settings import WorkerSettings
from kvbus.services.workers.model import sample
from kvbus.services.workers.single import SingleWorker
from kvbus.services.workers.synthetic import Synthetic
from kvbus.services.workers.worker import Worker
from tests.support.completions import GO, HOLD, complete
from tests.support.host import PATIENCE_S, until

NEW = np.random.default_rng(1).random((257, 32), np.float32)


def update(weight=NEW, name="embedding", **options):
    return control.UpdateWeights(tensors={name: control.Tensor.of(weight)}, **options)


def test_kv_from_old_weights_is_never_decoded_by_new_ones(site, tmp_path):
    site.start("p0", "d0")
    client, old = site.client(), site.send("d0", control.CheckWeights())
    for command, words in [
        (update(NEW[:5]), "has shape (257, 32), not (5, 32)"),
        (update(name="embeding"), "did you mean 'embedding'"),
        (update(NEW * np.nan), "finite"),
        (update(NEW.astype(np.float64) * 1e300), "finite"),
        (control.UpdateWeights(str(tmp_path)), "can't read"),
        (control.UpdateWeights("an/org-model"), "there is no folder"),
        (control.CheckWeights("0"), "not 0"),
    ]:
        assert words in site.control.send("d0", command).message
    assert site.send("d0", control.CheckWeights(old["checksum"])) == old

    site.send("d0", update())
    with pytest.raises(openai.InternalServerError, match=r"weights.versions? differ"):
        complete(client)
    np.save(tmp_path / "embedding.npy", NEW)
    site.send("p0", control.UpdateWeights(str(tmp_path)))
    assert complete(client) == "hello"
    prefill, decode = (site.send(name, control.CheckWeights()) for name in ("p0", "d0"))
    assert (prefill, prefill["version"]) == (decode, "1")
    assert prefill["checksum"] != old["checksum"]
    [reply] = site.control.send("p0", control.GetWeight("embedding")).replies
    assert (reply.value_as(control.Tensor).numpy() == NEW).all()
    assert "is '1' already" in site.control.send("p0", update(version="1")).message

    # Even with the version made to lie.
    site.send("p0", update(NEW / 2))
    site.send("p0", control.Set(weights_version="1"))
    with pytest.raises(openai.InternalServerError, match="model differs"):
        complete(client)


def test_an_update_waits_for_running_requests_or_aborts_them(site):
    site.start("p0", "d0")
    client = site.client()

    def running():
        site.send("d0", HOLD)
        stream = complete(client, stream=True)
        next(stream)
        return stream

    stream = running()
    late = until(lambda: (r := site.control.send("d0", update(), 1)).replies and r)
    assert "1 requests are still running" in late.message
    assert site.send("d0", control.CheckWeights())["version"] is None
    site.send("d0", control.SlowDown(0.05))
    site.send("d0", update(version="v7"))
    assert "".join(chunk.choices[0].text for chunk in stream) == "ello"

    site.send("p0", update(version="v7"))
    stream = running()
    site.send("d0", update(abort_running=True))
    with pytest.raises(openai.APIError, match="updating its weights"):
        list(stream)
    assert site.send("d0", control.CheckWeights())["version"] == "v8"


def test_a_worker_that_is_drained_or_without_memory_is_not_ready_until_resumed(site):
    site.start("p0", "d0")
    client = site.client()
    for stop, go in [
        (control.Drain(), control.Resume()),
        (control.ReleaseMemory(), control.ResumeMemory()),
    ]:
        assert complete(client) == "hello"
        for name, worker in site.workers.items():
            site.send(name, stop)
            assert (worker.get("/readyz")[0], worker.get("/healthz")[0]) == (503, 200)
        until(lambda: site.gateway.get("/readyz")[0] == 503)
        for name in site.workers:
            site.send(name, go)
        site.gateway.wait_until_ready()
    assert complete(client) == "hello"
    assert site.workers["d0"].scrape()("kvbus_transfers_total", outcome="success") == 3


def test_commands_act_on_a_running_request_or_are_refused_by_name(site, tmp_path):
    site.start("p0", "d0", max_loras=1, pool_tokens=64)
    client = site.client()

    def refusal(command, timeout=PATIENCE_S):
        result = until(lambda: (r := site.control.send("d0", command, timeout)).replies and r)
        assert not result.ok
        return result.message

    for command in [
        control.UpdateWeightsFromIpc({}),
        control.AttachStorage("file"),
        control.DetachStorage(),
        control.ClearStorage(),
        control.StartExpertRecord(),
        control.StopExpertRecord(),
        control.DumpExpertRecord(),
        control.Dumper("get_state"),
    ]:
        assert f"has no {name_of(type(command))}" in refusal(command)
    assert "has no `streaming`" in refusal(control.OpenSession(streaming=True))
    assert "has no settings" in refusal(control.Set(engine={"max_loras": 2}))
    assert site.send("d0", control.Get(("max_loras",))) == {"max_loras": 1}

    safetensors.numpy.save_file({"shift": np.array(1)}, tmp_path / "adapter_model.safetensors")
    for name in site.workers:
        site.send(name, control.LoadLora("shifted", str(tmp_path), pinned=True))
    assert "are pinned" in refusal(control.LoadLora("another", str(tmp_path)))
    site.send("d0", HOLD)
    until(lambda: "shifted" in [model.id for model in client.models.list()], "the gateway")
    stream = client.completions.create(model="shifted", prompt="HAL", stream=True)
    first = next(stream)
    assert site.load("d0", "requests")["running"] == 1
    assert "requests for LoRA 'shifted' are still" in refusal(control.UnloadLora("shifted"), 1)
    assert "1 requests are still running" in refusal(control.Drain(), 1)
    site.send("d0", GO)
    site.send("d0", control.UnloadLora("shifted"))
    assert "".join(chunk.choices[0].text for chunk in [first, *stream]) == "IBM"
    site.send("d0", control.Drain())
    assert "dropped 0 cached pages" in site.control.send("d0", control.Flush()).message
    assert (site.load("d0", "requests")["running"], site.load("d0", "loras")) == (0, {})
    assert site.load("d0", "memory") == {"pages": 4, "free_pages": 4}


@pytest.mark.long
def test_a_refused_command_says_why_and_leaves_nothing_behind(site, tmp_path):
    site.start("p0", "d0")
    site.send("p0", control.StartProfile(60))
    again = control.StartProfile(60, output_dir=str(tmp_path))
    for _ in range(2):  # the second would find torch's profiler, if the first had left it running
        assert "a profile is already" in site.control.send("p0", again, PATIENCE_S).message
    assert "dp_rank" in site.control.send("p0", control.Loads(("memory",), dp_rank=7)).message
    released = site.control.send("p0", control.ReleaseMemory(("weights",)))
    assert "released weights" in released.message
    assert "resumed weights" in site.control.send("p0", control.ResumeMemory()).message
    with pytest.raises(kvbus.UsageError, match="enum value 'weight'"):
        arguments.build(control.ReleaseMemory, Order("release-memory", {"tags": "weight"}, True))


def test_kv_of_one_lora_is_never_decoded_with_another(fleet):
    settings = WorkerSettings.resolve({**fleet.options, "model": "synthetic", "pool_tokens": 16})
    prefill, decode = Worker("prefill", "p0", settings), Worker("decode", "d0", settings)
    for worker in (prefill, decode):
        fleet.callback(worker.manager.close, 0)

    async def run(worker, serve, job, digest):
        lora = control.Lora(name="same name", path="", digest=digest)
        worker.model._shifts[str(lora.id)] = 0
        with pytest.raises(Refusal, match="tag"):
            _ = [line async for line in serve(job, lora)]

    async def both():
        await asyncio.gather(
            run(prefill, prefill.prefill, PrefillJob(1, "hello"), "old"),
            run(decode, decode.decode, DecodeJob(1, "p0", 5, 9), "new"),
        )

    asyncio.run(both())


def test_each_layer_of_each_chunk_moves_while_the_next_is_computed(fleet, monkeypatch):
    prefill = SingleWorker(
        "prefill", "p0", {**fleet.options, "model": "synthetic", "chunk_tokens": 16}
    )
    fleet.callback(prefill.close)
    model = prefill.worker.model
    pool = kvbus.KVPool.allocate(model.layout(16), pages=3, aux_slots=0)
    receiver = fleet.manager("decode", "d0", pool).receiver("p0", 1)
    receiver.init(range(3), 40)
    store, sizes = model.store, []

    def store_once_the_last_layer_has_landed(cache, pool, pages, start, layers):
        until(lambda: receiver.stats.bytes == 256 * sum(sizes), "the layer")
        sizes.append(len(cache.tokens) - start)
        store(cache, pool, pages, start, layers)

    monkeypatch.setattr(model, "store", store_once_the_last_layer_has_landed)
    list(prefill.prefill(1, "x" * 40, 1))
    assert (sizes, receiver.wait(PATIENCE_S)) == ([16] * 8 + [8] * 4, kvbus.KVPoll.Success)


def test_workers_on_a_device_serve_and_take_weights_but_keep_their_memory(site, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    site.start("p0", "d0", device="CPU:0", pool_tokens=256)
    client = site.client()
    assert complete(client) == "hello"
    assert "its pool is on cpu:0" in site.control.send("d0", control.ReleaseMemory()).message
    for name in site.workers:
        site.send(name, update())
    site.gateway.wait_until_ready()
    assert complete(client) == "hello"


class LateDevice(devices.Device):
    """Queues work as a GPU does, and runs none until the test says so or its owner waits."""

    def __init__(self):
        super().__init__()
        self.queued, self.ran, self.refusals = [], 0, 0
        self._lock = threading.Lock()

    def run(self):
        with self._lock:
            while self.ran < len(self.queued):
                self.queued[self.ran]()
                self.ran += 1

    def event(self):
        device, mark = self, len(self.queued)

        class Event:
            def query(self):
                device.refusals += device.ran < mark
                return device.ran >= mark

            def synchronize(self):
                device.run()

        return Event()


@pytest.fixture
def late_workers(fleet, monkeypatch):
    monkeypatch.setattr(devices, "find", lambda name: LateDevice())
    options = {**fleet.options, "model": "synthetic", "pool_tokens": 16}
    pair = SingleWorker("prefill", "p0", options), SingleWorker("decode", "d0", options)
    for each in pair:
        fleet.callback(each.close)
    return pair


def answer(prefill, decode, late):
    """One request, in which `late`'s work runs only once kvbus has been told "not yet"."""
    with ThreadPoolExecutor() as threads:
        sent = threads.submit(list, prefill.prefill(1, "hello", 9))
        pieces = threads.submit(list, decode.decode(1, "p0", 5, 9))
        until(lambda: late.refusals or pieces.done(), "kvbus to ask")
        until(lambda: late.run() or pieces.done(), "the answer")
        sent.result()
        return "".join(piece.text for piece in pieces.result())


def test_a_layer_is_sent_only_once_the_kernel_that_stores_it_has_run(late_workers, monkeypatch):
    worker = late_workers[0].worker
    store, device = worker.model.store, worker.device
    monkeypatch.setattr(worker.model, "store", lambda *a: device.queued.append(lambda: store(*a)))
    assert answer(*late_workers, device) == "hello"
    assert device.refusals


def test_a_room_lands_only_after_the_kernels_that_were_queued_on_its_pages(late_workers):
    worker = late_workers[1].worker
    worker.device.queued.append(lambda: worker.pool.kv[0].fill(0))
    assert answer(*late_workers, worker.device) == "hello"
    assert worker.device.refusals


def test_pages_are_freed_only_once_the_kernel_that_reads_them_has_run(late_workers, monkeypatch):
    worker, free_while_read = late_workers[1].worker, []
    load = worker.model.load

    def load_and_read_again_later(*args):
        load(*args)
        worker.device.queued.append(lambda: free_while_read.append(worker.pages.available))

    monkeypatch.setattr(worker.model, "load", load_and_read_again_later)
    assert answer(*late_workers, worker.device) == "hello"
    assert (free_while_read, worker.pages.available) == ([0], 1)


@pytest.mark.parametrize("kind", [devices.Device, devices.TorchDevice])
def test_the_synthetic_model_sees_any_flipped_bit_and_another_rooms_kv(kind):
    model, pages = Synthetic(kind("cpu")), np.array([3, 1])
    pool = kvbus.KVPool.allocate(model.layout(1), pages=4)
    model.step(cache := model.new_cache(1, 2), [10, 20])
    model.store(cache, pool, pages, 0)
    model.load(model.new_cache(1, 2), pool, pages, 2)
    with pytest.raises(kvbus.KVBusError, match="corrupt"):
        model.load(model.new_cache(2, 2), pool, pages, 2)
    for kv in pool.kv:
        row = kv.view(np.uint8).reshape(4, -1)[3]
        for at in range(len(row)):
            row[at] ^= 1 << at % 8
            with pytest.raises(kvbus.KVBusError, match="corrupt"):
                model.load(model.new_cache(1, 2), pool, pages, 2)
            row[at] ^= 1 << at % 8


def test_sampling_follows_temperature_and_top_p():
    logits = np.log(np.array([0.1, 0.6, 0.3], np.float32))

    def shares(**options):
        draws = [sample(logits, Sampling(**options), position) for position in range(2000)]
        return np.bincount(draws, minlength=3) / len(draws)

    assert shares().tolist() == shares(temperature=1, top_p=0).tolist() == [0, 1, 0]
    assert shares(temperature=1) == pytest.approx([0.1, 0.6, 0.3], abs=0.03)
    assert shares(temperature=0.5) == pytest.approx(np.array([1, 36, 9]) / 46, abs=0.03)
    assert shares(temperature=1, top_p=0.8) == pytest.approx([0, 2 / 3, 1 / 3], abs=0.03)


def test_the_next_weights_version():
    assert next_version("7@a1", control.UpdateWeights(source="b1")) == "8@b1"
    assert [*map(next_version, [None, "9", "v1.9", "base"])] == ["1", "10", "v1.10", "base1"]
