"""Each fleet command by its effect, on real servers of a tiny model.

Prefill has its connector inside a MultiConnector, and takes weights by IPC. Decode has no stats of
vLLM's, and takes weights by NCCL. A second pair, with several ranks each, joins for the last tests.
All have vLLM's development routes only so that tests can call its own API.
"""

import gzip
import itertools
import json
import re
import types

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.numpy import load_file
from vllm.distributed.utils import StatelessProcessGroup

import kvbus
from kvbus import control
from kvbus.integrations.vllm import versions
from kvbus.weights import Offer
from tests.engines.fronted import name_of, service
from tests.engines.servers import MODEL, RequestFailed, free_port, running, traffic, wait_until
from tests.engines.vllm import tiny
from tests.engines.vllm.commanded import (
    CLUSTER,
    LIKE_A_GPU,
    PROMPT,
    Operator,
    Trainer,
    answer_of,
    listing,
    llama,
    saved,
    serve,
    through,
    ticket,
)
from tests.engines.vllm.deployment import KVBUS, NO_WORKER_PROCESS, SHARED_NUMA_NODE

seeds = itertools.count(1)


def with_lora(model, seed):
    torch.manual_seed(seed)
    config = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return get_peft_model(model, config)


@pytest.fixture(scope="module")
def site(real_servers, nats, tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    base, given = saved(llama(0), root / "base"), saved(with_lora(llama(0), 100), root / "given")
    flags = (*LIKE_A_GPU, "--enable-prompt-tokens-details", "--enable-lora")
    flags += ("--max-cpu-loras", 2, "--lora-modules", f"given={given}", "--weight-transfer-config")
    env = {**NO_WORKER_PROCESS, "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    env["TEST_STORAGE"] = str(storage := root / "storage")
    other = {"kv_connector": "Storage", "kv_connector_module_path": "tests.engines.vllm.like_a_gpu"}
    inner = [{**each, "kv_role": "kv_producer"} for each in (other, KVBUS)]
    prefill = serve(
        *("prefill", "kv_producer", nats, base, *flags, '{"backend": "ipc"}'),
        env=env,
        kv_connector="MultiConnector",
        kv_connector_module_path=None,
        kv_connector_extra_config={"connectors": inner},
    )
    decode = serve(
        *("decode", "kv_consumer", nats, base, *flags, '{"backend": "nccl"}'),
        "--disable-log-stats",
        env=env,
    )
    bus = {"KVBUS_NATS": nats.url, "KVBUS_CLUSTER": CLUSTER}
    gateway = service("gateway", ["--engine", "vllm"], bus)
    servers = {"prefill": prefill, "decode": decode, "both": (prefill, decode), "gateway": gateway}
    files = {"base": base, "given": given, "storage": storage}
    with running(prefill, decode), control.Client(nats=nats.url, cluster=CLUSTER) as client:
        (operator := Operator(client)).meet(prefill, decode)
        with running(gateway):
            yield types.SimpleNamespace(client=client, operator=operator, **servers, **files)


@pytest.fixture
def fresh(site):
    """Both servers with the base model's weights, one version, and nothing held or cached."""
    version = f"base{next(seeds)}-0"  # an update counts up the last number
    for server in site.both:
        site.operator.ok(server, control.SlowDown(0))
        site.operator.ok(server, control.UpdateWeights(site.base, version=version))
        site.operator.ok(server, control.Resume())
    site.version = version
    return site


@pytest.fixture
def new(tmp_path):
    """Weights that no server has seen."""
    model = llama(next(seeds))
    folder = saved(model, tmp_path / "new")
    weights, answer = model.state_dict(), answer_of(model)
    return types.SimpleNamespace(model=model, folder=folder, weights=weights, answer=answer)


BASE = answer_of(llama(0))


def cached_tokens(server, **fields):
    usage = server.ask(PROMPT, max_tokens=1, **fields).json()["usage"]
    return (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)


def long_request(site, server, **fields):
    """It runs for minutes, or until the server is at full speed again."""
    site.operator.ok(server, control.SlowDown(1.0))
    call = server.ask(PROMPT, max_tokens=100, ignore_eos=True, **fields)
    wait_until(lambda: site.operator.load(server, "core")[0]["running"], "the request to run")
    return call


def models_at(gateway):
    return {model["id"] for model in json.loads(gateway.get("/v1/models"))["data"]}


def tokens_at(gateway, model="smol", prompt=PROMPT):
    body = {"model": model, "prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    answer = gateway.post("/v1/completions", {**body, "return_token_ids": True}).json()
    return answer["choices"][0]["token_ids"]


def merged_trace(site, server):
    message = site.operator.ok(server, control.StopProfile()).message
    [merged] = re.findall(r"merged trace is (\S+)", message)
    with gzip.open(merged) as file:
        return json.load(file)["traceEvents"]


def refuses_requests(server, why):
    with pytest.raises(RequestFailed, match=f"status 503.*{why}"):
        server.ask(PROMPT).text()
    with pytest.raises(RequestFailed, match="status 503"):
        server.get("/health")
    server.get("/ping")


@pytest.mark.short
def test_servers_with_no_further_flag_have_agents(pair, nats):
    with control.Client(nats=nats.url) as client:
        (operator := Operator(client)).meet(pair.prefill, pair.decode)
        operator.ok(pair.decode, control.Drain())
        try:
            refuses_requests(pair.decode, "drained")
        finally:
            operator.ok(pair.decode, control.Resume())
        assert "--enable-sleep-mode" in operator.refusal(pair.decode, control.ReleaseMemory())
        assert "--enable-lora" in operator.refusal(pair.decode, control.LoadLora("a", MODEL))
        if versions.HAS_MANAGER_CONFIGS:  # whose direct reload would fail halfway on a CPU
            assert "layerwise" in operator.refusal(pair.decode, control.UpdateWeights(MODEL))
    assert pair.complete_and_count("The capital of Italy, which has agents, is")[1]


# ---- Announcements and settings ----


def test_the_gateway_finds_the_servers(site):
    assert models_at(site.gateway) == {"smol", "given"}
    assert tokens_at(site.gateway) == BASE[0]
    assert tokens_at(site.gateway, "given") == answer_of(with_lora(llama(0), 100))[0] != BASE[0]


def test_a_server_answers_to_its_engine_id_too(fresh):
    params = ticket(fresh.prefill)
    result = fresh.client.send(params["remote_engine_id"], control.Loads(("queues",)))
    assert result.replies[0].value["queues"][0]["ended"] == 1
    assert (
        fresh.client.cancel(params["remote_engine_id"], int(params["remote_room"], 16)).result().ok
    )


def test_loads_show_running_and_queued_requests_and_abort_ends_them(fresh):
    operator, decode = fresh.operator, fresh.decode
    calls = [long_request(fresh, decode)]
    calls += [decode.ask(tiny.prompt(n, 9), max_tokens=100, ignore_eos=True) for n in range(5)]

    def counts():
        return [operator.load(decode, "server")[name] for name in ("running", "queued")]

    wait_until(lambda: counts() == [4, 2], "--max-num-seqs to be reached")
    [memory] = operator.load(decode, "memory")
    assert 1 - memory["free_blocks"] / memory["blocks"] == pytest.approx(memory["kv_usage"])
    assert memory["blocks"] - memory["free_blocks"] >= 6
    assert "aborted 6 requests" in operator.ok(decode, control.Abort(all=True)).message
    assert {call.json()["choices"][0]["finish_reason"] for call in calls} == {"abort"}
    operator.ok(decode, control.SlowDown(0))
    wait_until(lambda: counts() == [0, 0], "an idle engine")


def test_abort_ends_the_request_of_one_room(fresh):
    params = ticket(fresh.prefill)
    call = long_request(fresh, fresh.decode, kv_transfer_params=params)
    other = fresh.decode.ask(PROMPT, max_tokens=100, ignore_eos=True)
    fresh.operator.ok(fresh.decode, control.Abort(room=int(params["remote_room"], 16)))
    fresh.operator.ok(fresh.decode, control.SlowDown(0))
    reasons = [each.json()["choices"][0]["finish_reason"] for each in (call, other)]
    assert reasons == ["abort", "length"]


def test_get_and_set_reach_vllms_settings(fresh):
    operator, decode = fresh.operator, fresh.decode
    settings = operator.value(decode, control.Get())
    assert (settings["max_num_seqs"], settings["dtype"]) == (4, "float32")
    assert "hf_token" not in settings
    assert "max_num_seqs" in operator.refusal(decode, control.Set(engine={"max_num_seqs": 1}))
    operator.ok(decode, control.Set(engine={"max_num_queued_reqs": 1}))
    call = long_request(fresh, decode)
    with pytest.raises(RequestFailed, match="status 503"):
        decode.ask(PROMPT).text()
    operator.ok(decode, control.Set(engine={"max_num_queued_reqs": None}))
    operator.ok(decode, control.SlowDown(0))
    assert call.json()["usage"]["completion_tokens"] == 100
    assert tiny.generate(decode, PROMPT, 8) == BASE


# ---- Drain, caches and profiles ----


def test_after_a_drain_nothing_runs(fresh):
    operator, decode = fresh.operator, fresh.decode
    call = long_request(fresh, decode)
    assert not fresh.client.send(name_of(decode), control.Drain(), 2).ok
    refuses_requests(decode, "drained")
    operator.ok(decode, control.SlowDown(0))
    operator.ok(decode, control.Drain())
    assert operator.load(decode, "core")[0]["running"] == 0
    assert call.json()["usage"]["completion_tokens"] == 100
    operator.ok(decode, control.Resume())
    assert through(*fresh.both) == BASE


def test_after_a_flush_no_token_is_cached(fresh):
    operator, prefill = fresh.operator, fresh.prefill
    params = ticket(prefill)
    assert "holds blocks" in operator.refusal(prefill, control.Flush())
    assert cached_tokens(prefill) == 64
    assert tiny.generate(fresh.decode, PROMPT, 8, kv_transfer_params=params) == BASE
    operator.wait_until_no_blocks_are_held(*fresh.both)
    for server in fresh.both:
        operator.ok(server, control.Flush())
        assert [cached_tokens(server), cached_tokens(server)] == [0, 64]


def test_clear_storage_reaches_another_connector(site):
    site.storage.write_text("blocks")
    site.operator.ok(site.prefill, control.ClearStorage())
    assert site.storage.read_text() == ""
    assert "no connector" in site.operator.refusal(site.decode, control.ClearStorage())


@pytest.mark.parametrize(
    ("tags", "asleep"), [((), ["kv_cache", "weights"]), (("kv_cache",), ["kv_cache"])]
)
def test_release_memory_is_vllms_sleep(fresh, tags, asleep):
    operator = fresh.operator
    for server in fresh.both:
        operator.ok(server, control.ReleaseMemory(tags))
        assert operator.load(server, "memory")[0]["released"] == asleep
        refuses_requests(server, "released")
        if "weights" in asleep:
            assert "released" in operator.refusal(server, control.CheckWeights())
        operator.ok(server, control.ResumeMemory())
        assert operator.versions(server) == {fresh.version}
    assert through(*fresh.both) == BASE


def test_a_profile_needs_no_flag_and_takes_its_options(site, tmp_path):
    start = control.StartProfile(output_dir=str(tmp_path), record_shapes=True, merge_profiles=True)
    site.operator.ok(site.decode, start)
    site.decode.ask(PROMPT, max_tokens=2).text()
    events = merged_trace(site, site.decode)
    assert any(e["name"] == "aten::linear" and "Input Dims" in e["args"] for e in events)

    site.operator.ok(site.decode, control.StartProfile(output_dir=str(tmp_path), start_step=1000))
    assert "no trace" in site.operator.refusal(site.decode, control.StopProfile())


@pytest.mark.parametrize(
    ("command", "named"),
    [
        (control.OpenSession(), "open-session"),
        (control.CloseSession("s"), "close-session"),
        (control.AttachStorage("file"), "attach-storage"),
        (control.DetachStorage(), "detach-storage"),
        (control.StartExpertRecord(), "start-expert-record"),
        (control.StopExpertRecord(), "stop-expert-record"),
        (control.DumpExpertRecord(), "dump-expert-record"),
        (control.Dumper("get_state"), "dumper"),
        (control.ReleaseMemory(("weights",)), "keep its KV cache"),
        (control.ReleaseMemory(("cuda_graph",)), "CUDA graphs"),
        (control.StartProfile(activities=("MEM",)), "'MEM'"),
        (control.StartProfile(profile_by_stage=True), "profile_by_stage"),
        (control.UpdateWeightsFromIpc({}), "--weight-transfer-config"),
        (control.InitWeightsGroup("127.0.0.1", 1, 1, 2, backend="mpi"), "'mpi'"),
        (control.UpdateWeightsFromGroup(("a",), ("float32",), ((1,),)), "init-weights-group"),
    ],
)
def test_what_vllm_cannot_do_fails_by_name(site, command, named):
    assert named in site.operator.refusal(site.decode, command)
    assert site.operator.load(site.decode, "server")["reason"] is None


# ---- LoRAs ----


def test_a_loras_text_is_pefts_and_a_reused_name_meets_no_old_prefix(fresh, tmp_path):
    for seed in (1, 2):
        folder = saved(model := with_lora(llama(0), seed), tmp_path)
        for server in fresh.both:
            fresh.operator.ok(server, control.LoadLora("tuned", folder))
            digest = fresh.operator.load(server, "loras")["tuned"]["digest"]
            assert digest == kvbus.fingerprint(folder)
        assert through(*fresh.both, model="tuned") == answer_of(model)
        assert cached_tokens(fresh.prefill, model="tuned") == 64
        for server in fresh.both:
            fresh.operator.ok(server, control.UnloadLora("tuned"))
    with pytest.raises(RequestFailed, match="status 404"):
        fresh.prefill.ask(PROMPT, model="tuned").text()


def test_the_gateway_serves_a_lora_only_while_both_roles_have_it(fresh, tmp_path):
    load = control.LoadLora("both", saved(model := with_lora(llama(0), 6), tmp_path))
    fresh.operator.ok(fresh.prefill, load)
    assert "both" not in models_at(fresh.gateway)
    assert fresh.client.send_all(load).ok
    assert tokens_at(fresh.gateway, "both") == answer_of(model)[0] != BASE[0]
    assert fresh.client.send_all(control.UnloadLora("both")).ok
    assert "both" not in models_at(fresh.gateway)


def test_a_lora_of_vllms_own_routes_is_announced_and_reloaded_apart(fresh, tmp_path):
    operator, decode = fresh.operator, fresh.decode

    def digests():
        return {name: lora["digest"] for name, lora in operator.load(decode, "loras").items()}

    for seed in (3, 4):
        folder = saved(model := with_lora(llama(0), seed), tmp_path)
        body = {"lora_name": "own", "lora_path": folder, "load_inplace": seed == 4}
        decode.post("/v1/load_lora_adapter", body).text()
        expected = {"given": kvbus.fingerprint(fresh.given), "own": kvbus.fingerprint(folder)}
        wait_until(lambda: digests() == expected, "the announcement")  # noqa: B023
        assert tiny.generate(decode, PROMPT, 8, model="own") == answer_of(model)
    decode.post("/v1/unload_lora_adapter", {"lora_name": "own"}).text()
    wait_until(lambda: "own" not in digests(), "the announcement")


def test_loras_are_pinned_evicted_reloaded_and_waited_for(fresh, tmp_path):
    operator, decode = fresh.operator, fresh.decode
    folder = saved(model := with_lora(llama(0), 5), tmp_path)
    arrays = load_file(tmp_path / "adapter_model.safetensors")
    tensors = {name: control.Tensor.of(array) for name, array in arrays.items()}
    config = json.loads((tmp_path / "adapter_config.json").read_text())

    def loaded():
        return {name for name, lora in operator.load(decode, "loras").items() if lora["loaded"]}

    too_wide = control.LoadLora("bad", tensors=tensors, config={**config, "r": 512})
    assert "max_lora_rank" in operator.refusal(decode, too_wide)
    operator.ok(decode, control.LoadLora("pinned", folder, pinned=True))
    operator.ok(decode, control.LoadLora("sent", tensors=tensors, config=config))
    assert loaded() == {"pinned", "sent"}
    decode.ask(PROMPT, model="given").text()
    assert loaded() == {"pinned", "given"}
    assert tiny.generate(decode, PROMPT, 8, model="sent") == answer_of(model)

    call = long_request(fresh, decode, model="sent")
    assert not fresh.client.send(name_of(decode), control.UnloadLora("sent"), 2).ok
    operator.ok(decode, control.SlowDown(0))
    for name in ("sent", "pinned"):
        operator.ok(decode, control.UnloadLora(name))
    assert call.json()["usage"]["completion_tokens"] == 100


# ---- Weights ----


def test_an_update_from_a_folder_never_mixes_versions(fresh, new):
    operator, (prefill, decode) = fresh.operator, fresh.both
    held = ticket(prefill)
    operator.ok(prefill, control.UpdateWeights(new.folder, version="2"))
    assert operator.versions(prefill) == {"2"}
    assert json.loads(prefill.get("/weight_info")) == {"weight_version": "2"}
    assert cached_tokens(prefill) == 0
    assert tiny.generate(decode, PROMPT, 8, kv_transfer_params=held) == BASE
    with pytest.raises(RequestFailed, match="status 500"):
        through(prefill, decode)
    operator.ok(decode, control.UpdateWeights(new.folder, version="2"))
    assert through(prefill, decode) == new.answer


def test_an_update_aborts_running_requests_if_asked(fresh, new):
    call = long_request(fresh, fresh.decode)
    fresh.operator.ok(fresh.decode, control.UpdateWeights(new.folder, abort_running=True))
    assert call.json()["choices"][0]["finish_reason"] == "abort"
    fresh.operator.ok(fresh.decode, control.SlowDown(0))


def test_an_update_from_the_data_plane_pairs_with_one_from_a_folder(fresh, new, nats):
    with Offer("trained", new.weights, nats=nats.url, cluster=CLUSTER):
        fresh.operator.ok(fresh.prefill, control.UpdateWeights(source="trained", version="3"))
    fresh.operator.ok(fresh.decode, control.UpdateWeights(new.folder, version="3"))
    assert through(*fresh.both) == new.answer


def test_send_weights_copies_them_and_their_version(fresh, new):
    operator, (prefill, decode) = fresh.operator, fresh.both
    operator.ok(prefill, control.UpdateWeights(new.folder, version="4"))
    checksum = operator.value(prefill, control.CheckWeights())["checksum"]
    assert checksum in operator.refusal(decode, control.CheckWeights(expect=checksum))
    operator.ok(prefill, control.SendWeights(to=name_of(decode)))
    assert operator.versions(decode) == {"4"}
    operator.ok(decode, control.CheckWeights(expect=checksum))
    assert through(prefill, decode) == new.answer


def test_an_update_of_some_tensors_leaves_the_others(fresh):
    model = llama(0)
    (norm := model.model.norm.weight.data).copy_(torch.linspace(-1, 1, 128))
    for server in fresh.both:
        tensors = {"model.norm.weight": control.Tensor.of(norm)}
        fresh.operator.ok(server, control.UpdateWeights(tensors=tensors))
    assert through(*fresh.both) == answer_of(model) != BASE
    [reply] = fresh.operator.ok(fresh.decode, control.GetWeight("model.norm.weight", 5)).replies
    assert np.array_equal(reply.value_as(control.Tensor).numpy(), norm[:5])
    assert "no parameter" in fresh.operator.refusal(fresh.decode, control.GetWeight("norm"))


def test_a_bad_update_changes_nothing(fresh, new, tmp_path):
    def tensors(name, *shape):
        return control.UpdateWeights(tensors={name: control.Tensor.of(np.ones(shape, "f"))})

    lacking = dict(new.weights)
    del lacking["model.layers.1.mlp.down_proj.weight"]
    llama(0).save_pretrained(tmp_path / "lacking", state_dict=lacking)
    with open(f"{new.folder}/model.safetensors", "r+b") as file:
        file.truncate(100_000)
    for command, why in [
        (control.UpdateWeights(str(tmp_path / "none")), "no safetensors"),
        (control.UpdateWeights(new.folder), "can't read"),
        (control.UpdateWeights(str(tmp_path / "lacking")), "layers.1.mlp.down_proj"),
        (control.UpdateWeights(source="nobody"), "nobody offers"),
        (tensors("model.nrom.weight", 128), "nrom"),
        (tensors("model.norm.weight", 64), "model.norm.weight"),
        (tensors("model.layers.0.mlp.down_proj.weight", 128, 256), "down_proj"),
        (tensors("model.layers.0.self_attn.q_proj.weight", 128, 128), "only a part"),
    ]:
        assert why in fresh.operator.refusal(fresh.prefill, command)
    assert fresh.operator.versions(fresh.prefill) == {fresh.version}
    assert through(*fresh.both) == BASE


def test_check_weights_sees_a_reset_and_a_nan(fresh):
    operator, decode = fresh.operator, fresh.decode
    operator.ok(decode, control.CheckWeights(action="snapshot"))
    operator.ok(decode, control.CheckWeights(action="reset"))
    assert "differ" in operator.refusal(decode, control.CheckWeights(action="compare"))
    refuses_requests(decode, "damaged")
    operator.ok(decode, control.UpdateWeights(fresh.base))
    operator.ok(decode, control.CheckWeights(action="compare"))
    nan = {"model.norm.weight": control.Tensor.of(np.full(128, np.nan, "f"))}
    operator.ok(decode, control.UpdateWeights(tensors=nan))
    assert "NaN" in operator.refusal(decode, control.CheckWeights())


def test_an_update_from_a_gloo_trainer(fresh, new):
    for server in fresh.both:
        Trainer(size=2).update(fresh.operator, server, new.weights, "5")
    assert through(*fresh.both) == new.answer


def ipc_handles(new):
    names, dtype_names, shapes = listing(new.weights)
    handles = [{"file": f"{new.folder}/model.safetensors"}] * len(names)
    return {"names": names, "dtype_names": dtype_names, "shapes": shapes, "ipc_handles": handles}


def test_nccl_and_ipc_updates_reach_vllms_weight_transfer(fresh, new):
    operator, (prefill, decode) = fresh.operator, fresh.both
    assert "IPCWeightTransferEngine" in operator.refusal(prefill, control.UpdateWeightsFromIpc({}))
    operator.ok(prefill, control.UpdateWeightsFromIpc(ipc_handles(new), version="6"))

    joined = operator.submit(
        decode, control.InitWeightsGroup("127.0.0.1", port := free_port(), 1, 2)
    )
    group = StatelessProcessGroup.create("127.0.0.1", port, 0, 2)
    assert joined.result().ok, joined.result().message
    for weight in new.weights.values():
        group.broadcast_obj(weight, 0)
    operator.ok(decode, control.UpdateWeightsFromGroup(*listing(new.weights), version="6"))
    operator.ok(decode, control.DestroyWeightsGroup())
    assert through(prefill, decode) == new.answer


# ---- vLLM's own API ----


def reload(server, folder):
    body = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
    return server.post("/collective_rpc", body).text()


def one_version(site, server):
    """Once the agent has heard what the ranks have."""
    [version] = wait_until(lambda: len(v := site.operator.versions(server)) == 1 and v, "the agent")
    return version


def test_servers_that_vllms_own_api_gave_equal_weights_still_pair(fresh, new):
    prefill, decode = fresh.both
    reload(prefill, fresh.base)
    assert one_version(fresh, prefill) == fresh.version

    held = ticket(prefill)
    prefill.post("/start_weight_update", {}).text()
    wait_until(lambda: fresh.operator.load(prefill, "server")["reason"], "it not to be ready")
    for command in (control.UpdateWeights(fresh.base), control.Set(weights_version="x")):
        assert "own API has not ended" in fresh.operator.refusal(prefill, command)
    prefill.post("/update_weights", {"update_info": ipc_handles(new)}).text()
    prefill.post("/finish_weight_update", {}).text()
    assert tiny.generate(decode, PROMPT, 8, kv_transfer_params=held) == BASE
    with pytest.raises(RequestFailed, match="status 500"):
        through(prefill, decode)
    reload(decode, new.folder)
    assert through(prefill, decode) == new.answer
    assert one_version(fresh, prefill) == one_version(fresh, decode) != fresh.version

    decode.post("/update_weight_version", {"new_version": "step 7"}).text()
    assert one_version(fresh, decode) == "step 7"


def test_a_request_that_runs_through_vllms_own_update_leaves_no_old_kv(fresh, new):
    call = long_request(fresh, fresh.decode)
    reload(fresh.decode, new.folder)
    fresh.operator.ok(fresh.decode, control.SlowDown(0))
    assert call.json()["usage"]["completion_tokens"] == 100
    assert tiny.generate(fresh.decode, PROMPT, 8) == new.answer


def test_a_request_that_waits_with_an_old_room_fails(fresh, new):
    operator, decode = fresh.operator, fresh.decode
    decode.post("/pause?mode=keep", {}).text()
    call = decode.ask(PROMPT, kv_transfer_params=ticket(fresh.prefill))
    wait_until(lambda: operator.load(decode, "server")["queued"], "the request to wait")
    assert "paused" in operator.load(decode, "server")["reason"]
    reload(decode, new.folder)
    decode.post("/resume", {}).text()
    with pytest.raises(RequestFailed, match="status 500"):
        call.text()
    operator.wait_until_no_blocks_are_held(*fresh.both)


def test_vllms_own_update_that_fails_halfway_does_not_look_healthy(fresh, new):
    operator, prefill = fresh.operator, fresh.prefill
    with pytest.raises(RequestFailed):
        prefill.post("/finish_weight_update", {}).text()  # it has not started, so nothing changes
    assert through(*fresh.both) == BASE

    handles = ipc_handles(new)
    handles["ipc_handles"] = [*handles["ipc_handles"][:-2], {}, {}]
    prefill.post("/start_weight_update", {}).text()
    with pytest.raises(RequestFailed):
        prefill.post("/update_weights", {"update_info": handles}).text()
    wait_until(lambda: "damaged" in (operator.load(prefill, "server")["reason"] or ""), "the agent")
    refuses_requests(prefill, "damaged")
    assert one_version(fresh, prefill) == fresh.version

    reload(prefill, fresh.base)
    wait_until(lambda: not operator.load(prefill, "server")["reason"], "the agent")
    assert through(*fresh.both) == BASE


# ---- Several ranks, and the whole fleet ----


class TestTwoOfEachRole:
    @pytest.fixture(scope="class")
    def others(self, site, nats):
        """Decode has vLLM's own CPU kernels, and an API process for each of its DP ranks."""
        tp2 = serve("tp2", "kv_producer", nats, site.base, *LIKE_A_GPU, "-tp", 2)
        env = SHARED_NUMA_NODE | {"VLLM_RELOAD_MODE": "layerwise"}
        dp2 = serve("dp2", "kv_consumer", nats, site.base, "-dp", 2, env=env)
        with running(tp2, dp2):
            site.operator.meet(tp2, dp2)
            yield tp2, dp2

    @pytest.fixture
    def fleet(self, fresh, others):
        for server in others:
            fresh.operator.ok(server, control.UpdateWeights(fresh.base, version=fresh.version))
        return *fresh.both, *others

    @pytest.mark.parametrize("route", ["folder", "source"])
    def test_an_update_rolls_through_under_load(self, site, fleet, new, nats, route):
        prompts = [tiny.prompt(seed, 40 + seed) for seed in range(4)]
        old, updated = ([answer_of(m, p)[0] for p in prompts] for m in (llama(0), new.model))
        turns = itertools.cycle(range(len(prompts)))

        def ask():
            index = next(turns)
            tokens = tokens_at(site.gateway, prompt=prompts[index])
            return "old" if tokens == old[index] else "new" if tokens == updated[index] else tokens

        command = control.UpdateWeights(**{route: new.folder if route == "folder" else "next"})
        offer = Offer("next", new.weights, nats=nats.url, cluster=CLUSTER)
        with offer, traffic(ask, clients=3) as answers:
            wait_until(lambda: len(answers) > 6, "the load")
            result = site.client.send_all(command, timeout=120)
        assert result.ok, result.message
        assert set(map(str, answers)) == {"old", "new"}
        [version] = set().union(*map(site.operator.versions, fleet))
        assert version != site.version
        for prefill, decode in itertools.product(fleet[::2], fleet[1::2]):
            assert through(prefill, decode) == new.answer

    def test_every_rank_joins_a_gloo_trainer(self, site, fleet, others, new):
        for server in others:
            Trainer(size=3).update(site.operator, server, new.weights, "8")
        assert [through(*others) for _ in range(2)] == [new.answer] * 2

    def test_vllms_own_api_gives_one_version_at_any_tp_size(self, site, fleet, others, new):
        for server in (others[0], site.decode):
            reload(server, new.folder)
        assert through(others[0], site.decode) == new.answer
        assert one_version(site, others[0]) == one_version(site, site.decode) != site.version

    def test_a_drain_holds_in_every_api_process(self, site, fleet, others):
        tp2, dp2 = others
        site.operator.ok(dp2, control.Drain())
        for _ in range(20):  # the kernel picks a process for each connection
            refuses_requests(dp2, "drained")
        site.operator.ok(dp2, control.Resume())
        assert [through(tp2, dp2) for _ in range(10)] == [BASE] * 10

    def test_a_merged_profile_has_every_rank(self, site, fleet, others, tmp_path):
        start = control.StartProfile(output_dir=str(tmp_path), merge_profiles=True)
        site.operator.ok(others[0], start)
        others[0].ask(PROMPT, max_tokens=2).text()
        events = merged_trace(site, others[0])
        ranks = {re.search(r"worker\d", e["pid"])[0] for e in events if e["name"] == "aten::linear"}
        assert ranks == {"worker0", "worker1"}

    def test_what_these_servers_cannot_do_changes_nothing(self, site, fleet, others):
        tp2, dp2 = others
        for server, command, why in [
            (tp2, control.SendWeights(to=name_of(site.decode)), "tp2"),
            (tp2, control.GetWeight("norm"), "no parameter"),
            (dp2, control.CheckWeights(action="reset"), "CPU kernels"),
            (dp2, control.SendWeights(to=name_of(site.decode)), "CPU kernels"),
            (dp2, control.LoadLora("a", site.given), "--api-server-count 1"),
        ]:
            assert why in site.operator.refusal(server, command)
        assert set().union(*map(site.operator.versions, fleet)) == {site.version}
        assert [through(tp2, site.decode), through(tp2, dp2)] == [BASE] * 2
