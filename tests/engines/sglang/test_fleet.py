"""Two prefills and two decodes of a tiny model behind kvbus's gateway, on a bus of their own.

One of each role has two ranks. The others have the features whose commands end in GPU code, with
plugin/gpu_stand_ins.py in its place.
"""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from kvbus import control
from kvbus.tools.local.nats_server import NatsServer
from kvbus.weights import Offer
from tests.engines.fronted import name_of, service
from tests.engines.servers import NATS_SERVER, RequestFailed, running, wait_until
from tests.engines.sglang import tiny
from tests.engines.sglang.commanding import Checkpoint
from tests.engines.sglang.servers import Pair, Site

SHARED = """
    --served-model-name tiny --enable-lora --lora-backend torch_native --max-lora-rank 8
    --lora-target-modules q_proj k_proj v_proj
"""
HICACHE = "--enable-hierarchical-cache --hicache-io-backend direct --hicache-mem-layout layer_first"
DECODE_CACHE = "--disaggregation-decode-enable-radix-cache"
SAVER_AND_EXPERTS = "--enable-memory-saver --expert-distribution-recorder-mode stat"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fleet")


@pytest.fixture(scope="module")
def base(folder):
    return Checkpoint(folder / "base")


@pytest.fixture(scope="module")
def tuned(folder):
    return Checkpoint(folder / "tuned", seed=1)


@pytest.fixture(scope="module")
def nats():
    """`send_all` would reach the other tests' servers too."""
    with NatsServer(NATS_SERVER) as server:
        yield server


@pytest.fixture(scope="module")
def fleet(real_servers, nats, folder, base, operator):
    def site(**env):
        return Site(nats.url, model=base.folder, TEST_LORA="1", **env)

    storing = site(
        TEST_STAND_INS="storage checkpoint_engine",
        SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR=str(folder / "storage"),
        DUMPER_SERVER_PORT="reuse",
    )
    saving = site(
        TEST_STAND_INS="memory_saver experts checkpoint_engine",
        SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR=str(folder / "experts"),
    )
    plain = site()
    servers = {
        "prefill": storing.prefill("prefill-storing", f"{SHARED} {HICACHE}"),
        "decode": saving.decode("decode-saving", f"{SHARED} {SAVER_AND_EXPERTS}"),
        "pp2": plain.prefill("prefill-pp2", f"{SHARED} --pp-size 2", 2),
        "tp2": plain.decode("decode-tp2", f"{SHARED} --tp-size 2 {DECODE_CACHE}", 2),
    }
    gateway = service("gateway", ["--engine", "sglang"], {"KVBUS_NATS": nats.url})
    with running(*servers.values(), gateway):
        operator.wait_for_agents(*servers.values())
        yield SimpleNamespace(
            **servers,
            servers=list(servers.values()),
            gateway=gateway,
            pair=Pair(saving, servers["prefill"], servers["decode"]),
            wide_pair=Pair(plain, servers["pp2"], servers["tp2"]),
        )


@pytest.fixture
def updating(fleet, operator, base):
    """For a test that changes the weights, which are put back afterwards."""
    yield
    operator.do_all(control.UpdateWeights(str(base.folder)))


def ask(fleet, base, seed, model="tiny"):
    body = {"model": model, "prompt": base.prompt(seed), "max_tokens": 8, "temperature": 0}
    return fleet.gateway.post("/v1/completions", body).json()["choices"][0]["text"]


def models(fleet):
    return {model["id"] for model in json.loads(fleet.gateway.get("/v1/models"))["data"]}


# ---- Several ranks, and the whole fleet ----


def test_pp2_prefill_to_tp2_decode(fleet, base):
    pair = fleet.wide_pair
    assert base.agrees_with(pair, 1)
    assert base.agrees_with(pair, 1)  # most of it is cached by now
    with pair.both_stalled(base.prompt(2), rid="unwanted") as calls:
        pair.decode.admin("/abort_request", rid="unwanted")
        for call in calls:
            with pytest.raises(RequestFailed, match="aborted room"):
                call.text()
    assert base.agrees_with(pair, 3)
    pair.wait_until_no_pages_are_held()


def test_a_flush_reaches_every_pp_stage(fleet, operator, base):
    def cached():
        on_prefill, on_decode = fleet.wide_pair.post(base.prompt(4), 8)
        assert on_decode.json()["output_ids"] == base.tokens(4)
        return on_prefill.json()["meta_info"]["cached_tokens"]

    assert (cached(), cached() > 0) == (0, True)
    operator.do_all(control.Flush())
    assert cached() == 0


def test_the_gateway_serves_a_lora_only_where_both_roles_have_it(fleet, operator, base, tmp_path):
    lora = tiny.lora(tmp_path / "lora", 1)
    operator.do_all(control.LoadLora("sql", str(lora)), role="prefill")
    with pytest.raises(RequestFailed, match=r"status (404|503)"):
        ask(fleet, base, 5, "sql")
    operator.do_all(control.LoadLora("sql", str(lora)))
    wait_until(lambda: models(fleet) == {"tiny", "sql"}, "the gateway to list it")
    assert ask(fleet, base, 5, "sql") == base.text(5, lora) != base.text(5)
    for pair in (fleet.pair, fleet.wide_pair):
        answer = pair.generate(base.prompt(5), 8, lora_path="sql")
        assert answer["output_ids"] == base.tokens(5, lora)
    operator.do_all(control.UnloadLora("sql"))
    wait_until(lambda: models(fleet) == {"tiny"}, "the gateway to drop it")


def test_a_lora_that_one_server_refuses_is_undone_on_all(fleet, operator, tmp_path):
    ours, other = tiny.lora(tmp_path / "ours", 1), tiny.lora(tmp_path / "other", 2)
    operator.do(fleet.tp2, control.LoadLora("taken", str(other)))
    result = operator.client.send_all(control.LoadLora("taken", str(ours)), 120)
    assert not result.ok
    assert name_of(fleet.tp2) in result.message
    having = [server for server in fleet.servers if "taken" in server.get("/v1/models")]
    assert having == [fleet.tp2]
    operator.do_all(control.UnloadLora("taken"))


@pytest.mark.parametrize("way", ["folder", "source"])
def test_an_update_rolls_through_under_load_with_no_failed_request(
    fleet, operator, base, tuned, nats, updating, way
):
    done, texts = threading.Event(), []

    def keep_asking():
        while not done.is_set():
            texts.append(ask(fleet, base, 6))

    with ThreadPoolExecutor(2) as threads, contextlib.ExitStack() as stack:
        stack.callback(done.set)
        clients = [threads.submit(keep_asking) for _ in range(2)]
        wait_until(lambda: texts, "the first answer")
        if way == "source":
            stack.enter_context(Offer("tuned", tuned.tensors, nats=nats.url))
        given = {"folder": str(tuned.folder), "source": "tuned"}
        operator.do_all(control.UpdateWeights(**{way: given[way]}, version=way))
    for client in clients:
        client.result()
    assert set(texts) == {base.text(6), tuned.text(6)}
    assert {operator.version(server) for server in fleet.servers} == {way}
    assert tuned.agrees_with(fleet.pair, 7)
    assert tuned.agrees_with(fleet.wide_pair, 7)


def test_weights_are_not_sent_to_a_server_of_another_shape(fleet, operator, base):
    assert "TP 2" in operator.refusal(fleet.tp2, control.SendWeights(name_of(fleet.decode)))
    assert base.agrees_with(fleet.pair, 8)


# ---- Commands that end in GPU code ----


def test_storage_keeps_kv_over_a_flush_but_not_for_other_weights(
    fleet, operator, base, tuned, folder, updating
):
    def files():
        return [path for path in (folder / "storage").rglob("*") if path.is_file()]

    def cached(model):
        operator.do(fleet.prefill, control.Flush())  # which waits for the writes to storage
        on_prefill, on_decode = fleet.pair.post(model.prompt(9), 8)
        assert on_decode.json()["output_ids"] == model.tokens(9)
        return on_prefill.json()["meta_info"]["cached_tokens"]

    policies = {"prefetch_policy": "wait_complete", "write_policy": "write_through"}
    assert "no cache storage" in operator.refusal(fleet.prefill, control.ClearStorage())
    assert "nosuch" in operator.refusal(fleet.prefill, control.AttachStorage("nosuch"))
    operator.do(
        fleet.prefill, control.AttachStorage("file", {"prefetch_threshold": 16}, **policies)
    )
    assert cached(base) == 0
    wait_until(files, "pages in storage")
    assert cached(base) > 0
    operator.do_all(control.UpdateWeights(str(tuned.folder)))
    assert cached(tuned) == 0
    assert cached(tuned) > 0
    operator.do(fleet.prefill, control.Flush())
    operator.do(fleet.prefill, control.ClearStorage())
    assert files() == []
    operator.do(fleet.prefill, control.DetachStorage())
    assert (cached(tuned), cached(tuned), files()) == (0, 0, [])


def test_released_memory_stops_requests_and_released_weights_need_an_update(
    fleet, operator, base, updating
):
    decode = fleet.decode
    operator.do(decode, control.ReleaseMemory(("kv_cache",)))
    with pytest.raises(RequestFailed, match=r"503.*released"):
        decode.post("/generate", {}).text()
    operator.do(decode, control.ResumeMemory())
    assert base.agrees_with(fleet.pair, 10)

    operator.do(decode, control.ReleaseMemory())
    assert "released" in operator.refusal(decode, control.UpdateWeights(str(base.folder)))
    assert "needs an update" in operator.do(decode, control.ResumeMemory()).message
    assert "released" in operator.refusal(decode, control.SendWeights(name_of(fleet.prefill)))
    with pytest.raises(RequestFailed, match="weights_version differs"):
        fleet.pair.generate(base.prompt(10))
    fleet.pair.wait_until_no_pages_are_held()
    operator.do(fleet.prefill, control.SendWeights(name_of(decode)))
    assert operator.section(decode, "server")["reason"] is None
    assert base.agrees_with(fleet.pair, 10)


def test_an_update_by_ipc(fleet, operator, tuned, updating):
    file = str(tuned.folder / "model.safetensors")
    assert "GPU-0" in operator.refusal(fleet.decode, control.UpdateWeightsFromIpc({"GPU-1": file}))
    operator.do(fleet.decode, control.UpdateWeightsFromIpc({"GPU-0": file}, version="ipc"))
    fleet.prefill.admin(
        "/update_weights_from_ipc", zmq_handles={"GPU-0": file}, weight_version="ipc"
    )
    assert operator.version(fleet.prefill) == operator.version(fleet.decode) == "ipc"
    assert tuned.agrees_with(fleet.pair, 11)


def test_the_expert_record_counts_the_steps_between_start_and_stop(fleet, operator, base, folder):
    fleet.pair.generate(base.prompt(12), 3)
    operator.do(fleet.decode, control.StartExpertRecord())
    fleet.pair.generate(base.prompt(12), 6)
    operator.do(fleet.decode, control.StopExpertRecord())
    fleet.pair.generate(base.prompt(12), 3)
    operator.do(fleet.decode, control.DumpExpertRecord())
    (file,) = (folder / "experts").iterdir()
    assert torch.load(file)["logical_count"].sum((0, 1)).tolist() == [0, 0, 5, 0]


def test_the_dumper_writes_tensors_once_it_is_told_to(fleet, operator, base, tmp_path):
    def dumper(method, **body):
        return operator.do(fleet.prefill, control.Dumper(method, body)).replies[0].value

    dumper("configure", enable=True, enable_output_console=False, dir=str(tmp_path))
    fleet.pair.generate(base.prompt(13), 1)
    dumper("configure", enable=False)
    assert list(tmp_path.rglob("*.pt"))
    assert dumper("get_state")[0]["config"]["dir"] == str(tmp_path)
    assert "Unknown dumper" in operator.refusal(fleet.prefill, control.Dumper("nosuch"))
