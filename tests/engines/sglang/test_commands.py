"""Each fleet command, by its effect on one real pair of a tiny model."""

import base64
import contextlib
import gzip
import json
import pickle
import re
import secrets
import shutil
import time

import pytest
import requests
import torch
from safetensors.torch import load_file, save_file

import kvbus
from kvbus import control
from kvbus.weights import Offer
from tests.engines.fronted import name_of
from tests.engines.servers import RELEASE, RequestFailed, free_port, running, wait_until
from tests.engines.sglang import tiny
from tests.engines.sglang.commanding import Checkpoint
from tests.engines.sglang.servers import ADMIN_KEY, Pair, Site, new_room

LORAS = "--enable-lora --lora-backend torch_native --max-loras-per-batch 3 --max-loaded-loras 3"
NORM, DOWN = "model.norm.weight", "model.layers.2.mlp.down_proj.weight"
ENDLESS = {"sampling_params": {"temperature": 0, "max_new_tokens": 500, "ignore_eos": True}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("commands")


@pytest.fixture(scope="module")
def base(folder):
    return Checkpoint(folder / "base")


@pytest.fixture(scope="module")
def tuned(folder):
    return Checkpoint(folder / "tuned", seed=1)


@pytest.fixture(scope="module")
def loras(folder):
    return [tiny.lora(folder / f"lora-{seed}", seed) for seed in range(4)]


@pytest.fixture(scope="module")
def pair(real_servers, nats, base, loras, operator):
    site = Site(nats.url, model=base.folder, TEST_LORA="1")
    flags = f"--served-model-name tiny {LORAS} --lora-paths given={loras[0]}"
    cached = f"{flags} --disaggregation-decode-enable-radix-cache"
    pair = Pair(
        site, site.prefill("prefill-commands", flags), site.decode("decode-commands", cached)
    )
    pair.both = pair.prefill, pair.decode
    with running(*pair.both):
        operator.wait_for_agents(*pair.both)
        yield pair


@pytest.fixture
def updating(pair, operator, base, request):
    """For a test that changes the weights, which are put back afterwards."""
    yield
    for server in pair.both:
        operator.do(server, control.UpdateWeights(str(base.folder), version=request.node.name))


def cached_tokens(pair, prompt):
    return [call.json()["meta_info"]["cached_tokens"] for call in pair.post(prompt, 1)]


def own_api(server, path, **body):
    key = {"Authorization": f"Bearer {ADMIN_KEY}"}
    return requests.post(server.url + path, json=body, headers=key, timeout=300).json()


def start_long_request(pair, prompt, **more):
    calls = pair.post(prompt, **ENDLESS, **more)
    wait_until(pair.decode.running_requests, "decode to run it")
    return calls[1]


@pytest.fixture
def slow_decode(pair, operator):
    operator.do(pair.decode, control.SlowDown(0.2))
    yield
    operator.do(pair.decode, control.SlowDown(0))


# ---- Loads, settings and admission ----


def test_loads_show_a_running_request_and_abort_ends_it_alone(pair, operator, base, slow_decode):
    room = new_room()
    first = start_long_request(pair, base.prompt(1), bootstrap_room=room)
    second = pair.post(base.prompt(2), **ENDLESS)[1]
    wait_until(lambda: operator.section(pair.decode, "server")["running"] == 2, "both to run")
    assert operator.section(pair.decode, "server")["kv_usage"] > 0
    assert operator.section(pair.decode, "core")[0]["num_used_tokens"] > 0
    assert operator.section(pair.decode, "disagg")[0]["mode"] == "decode"
    assert "while requests run" in operator.refusal(pair.decode, control.Flush())

    operator.do(pair.decode, control.Abort(room=room))
    assert first.json()["meta_info"]["finish_reason"]["type"] == "abort"
    assert operator.section(pair.decode, "server")["running"] == 1
    operator.do(pair.decode, control.Abort(all=True))
    assert second.json()["meta_info"]["finish_reason"]["type"] == "abort"
    wait_until(lambda: operator.section(pair.decode, "server")["kv_usage"] == 0, "an empty pool")


def test_slow_down_holds_up_each_forward_pass(pair, base, slow_decode):
    start = time.monotonic()
    pair.generate(base.prompt(3), 8)
    assert time.monotonic() - start > 7 * 0.2


def test_get_and_set_reach_the_engine_and_show_no_secret(pair, operator):
    name = "pp_max_micro_batch_size"
    for size in ("3", 4):
        operator.do(pair.prefill, control.Set(engine={name: size}))
        assert json.loads(pair.prefill.get("/server_info"))["internal_states"][0][name] == int(size)
    settings = operator.do(pair.prefill, control.Get()).replies[0].value
    assert (settings[name], settings["page_size"]) == (4, 16)
    assert ADMIN_KEY not in repr(settings)
    assert "must be a number" in operator.refusal(pair.prefill, control.Set(engine={name: "x"}))
    assert "can't set" in operator.refusal(pair.prefill, control.Set(engine={"page_size": 8}))


def test_after_a_flush_no_token_is_cached(pair, operator, base):
    cached_tokens(pair, base.prompt(4))
    assert all(cached_tokens(pair, base.prompt(4)))
    for server in pair.both:
        operator.do(server, control.Flush())
    assert cached_tokens(pair, base.prompt(4)) == [0, 0]


def test_a_drain_waits_for_requests_and_then_nothing_runs(pair, operator, base, slow_decode):
    call = pair.post(base.prompt(5), 16)[1]
    wait_until(pair.decode.running_requests, "decode to run it")
    operator.do(pair.decode, control.Drain())
    assert len(call.json(timeout=1)["output_ids"]) == 16
    for path in ("/generate", "/v1/completions", "/v1/chat/completions"):
        with pytest.raises(RequestFailed, match=r"503.*drained"):
            pair.decode.post(path, {}).text()
    with pytest.raises(RequestFailed, match=r"503.*drained"):
        pair.decode.get("/health")
    operator.do(pair.decode, control.Resume())
    assert base.agrees_with(pair, 5)


def test_a_pause_through_sglangs_api_is_announced(pair, operator):
    pair.prefill.admin("/pause_generation", mode="in_place")
    try:
        assert "paused" in operator.section(pair.prefill, "server")["reason"]
    finally:
        pair.prefill.admin("/continue_generation")
    assert operator.section(pair.prefill, "server")["reason"] is None


def test_a_profile_is_merged_and_has_the_models_operators(pair, operator, base, tmp_path):
    start = control.StartProfile(
        output_dir=str(tmp_path / "new"), with_stack=False, merge_profiles=True, profile_prefix="a"
    )
    operator.do(pair.decode, start)
    assert "already running" in operator.refusal(pair.decode, start)
    pair.generate(base.prompt(6), 3)
    said = operator.do(pair.decode, control.StopProfile()).message
    (merged,) = (tmp_path / "new").glob("merged-a-*")
    assert str(merged) in said
    assert b"aten::" in gzip.decompress(merged.read_bytes())


def test_a_profile_that_has_not_begun_is_disarmed(pair, operator, base, tmp_path):
    waiting = control.StartProfile(output_dir=str(tmp_path), profile_by_stage=True, num_steps=1)
    operator.do(pair.decode, waiting)
    assert "no trace" in operator.do(pair.decode, control.StopProfile()).message
    pair.generate(base.prompt(6), 4)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (control.StartProfile(profile_by_stage=True), "needs num_steps"),
        (control.StartProfile(activities=("MEM",)), "activities are CPU"),
        (control.StartProfile(output_dir=f"{__file__}/traces"), "can't write"),
        (control.ReleaseMemory(), "--enable-memory-saver"),
        (control.StartExpertRecord(), "--expert-distribution-recorder-mode"),
        (control.DumpExpertRecord(), "--expert-distribution-recorder-mode"),
        (control.Dumper("get_state"), "DUMPER_SERVER_PORT"),
        (control.AttachStorage("file"), "Hierarchical cache is not enabled"),
        (control.DetachStorage(), "Hierarchical cache is not enabled"),
        (control.ClearStorage(), "no cache storage"),
        (control.OpenSession(streaming=True), "--enable-streaming-session"),
        (control.CloseSession("unknown"), "no session"),
        (control.GetWeight("unknown"), "no weight"),
        (control.CheckWeights(action="compare"), "no snapshot"),
        (control.DestroyWeightsGroup(), "does not exist"),
        (control.UpdateWeightsFromGroup((NORM,), ("float32",), ((128,),)), "not in"),
        (control.UpdateWeightsFromIpc({"GPU-0": "ipc://none"}), "checkpoint.engine"),
        (control.UpdateWeights(source="nobody"), "nobody offers"),
        (control.UpdateWeights(f"{__file__}/weights"), "no folder"),
    ],
    ids=lambda each: type(each).__name__ if isinstance(each, control.Command) else "",
)
def test_what_this_server_cannot_do_fails_by_name_and_changes_nothing(
    pair, operator, base, command, reason
):
    version = operator.version(pair.decode)
    assert re.search(reason, operator.refusal(pair.decode, command))
    assert operator.version(pair.decode) == version
    assert base.agrees_with(pair, 7)


def test_a_request_in_a_session_continues_the_last(pair, operator, base):
    for server in pair.both:
        operator.do(server, control.OpenSession("chat"))
    assert "open already" in operator.refusal(pair.decode, control.OpenSession("chat"))

    def turn(rid, after, tokens, max_tokens):
        session = {"id": "chat", "rid": after}
        return pair.generate(tokens, max_tokens, rid=rid, session_params=session)["output_ids"]

    first = turn("first", None, base.prompt(8), 1)
    whole = pair.generate([*base.prompt(8), *first, 70, 71], 8)["output_ids"]
    assert turn("second", "first", [70, 71], 8) == whole
    # Prefill's session has only the first token of that answer, and so another prompt.
    with pytest.raises(RequestFailed, match="prompt differs"):
        turn("third", "second", [72], 8)
    for server in pair.both:
        operator.do(server, control.CloseSession("chat"))
        assert "no session" in operator.refusal(server, control.CloseSession("chat"))
    assert operator.do(pair.decode, control.OpenSession()).replies[0].value["id"]


# ---- LoRAs ----


def lora_tokens(pair, base, name):
    return pair.generate(base.prompt(9), 8, lora_path=name)["output_ids"]


def announced(operator, server):
    return {name: each["digest"] for name, each in operator.section(server, "loras").items()}


def test_a_lora_from_a_path_or_tensors_gives_pefts_text_until_it_is_unloaded(
    pair, operator, base, loras
):
    tensors = load_file(loras[1] / "adapter_model.safetensors")
    config = json.loads((loras[1] / "adapter_config.json").read_text())
    tensors = {name: control.Tensor.of(tensor) for name, tensor in tensors.items()}
    operator.do(pair.prefill, control.LoadLora("sql", str(loras[1])))
    operator.do(pair.decode, control.LoadLora("sql", tensors=tensors, config=config))
    assert lora_tokens(pair, base, "sql") == base.tokens(9, loras[1]) != base.tokens(9)
    for server in pair.both:
        digests = {"given": kvbus.fingerprint(loras[0]), "sql": kvbus.fingerprint(loras[1])}
        assert announced(operator, server) == digests
        operator.do(server, control.UnloadLora("sql"))
        assert list(announced(operator, server)) == ["given"]
    for call in pair.post(base.prompt(9), lora_path="sql"):
        with pytest.raises(RequestFailed, match="never been loaded"):
            call.text()


def test_an_unload_waits_for_the_loras_requests(pair, operator, base, loras, slow_decode):
    for server in pair.both:
        operator.do(server, control.LoadLora("busy", str(loras[1])))
    call = pair.post(base.prompt(9), 8, lora_path="busy")[1]
    wait_until(pair.decode.running_requests, "decode to run it")
    for server in reversed(pair.both):
        operator.do(server, control.UnloadLora("busy"))
        assert not pair.decode.running_requests()
    assert call.json()["output_ids"] == base.tokens(9, loras[1])


def test_an_evicted_lora_is_still_served_and_a_pinned_one_is_not_evicted(
    pair, operator, base, loras
):
    for server in pair.both:
        for seed in (1, 2, 3):
            operator.do(server, control.LoadLora(f"n{seed}", str(loras[seed]), pinned=seed == 1))
    for name, seed in (("given", 0), ("n2", 2)):
        loaded = [model["id"] for model in json.loads(pair.decode.get("/v1/models"))["data"]]
        assert ("n1" in loaded, name in loaded) == (True, False)
        assert name in announced(operator, pair.decode)
        assert lora_tokens(pair, base, name) == base.tokens(9, loras[seed])
    for server in pair.both:
        for seed in (1, 2, 3):
            operator.do(server, control.UnloadLora(f"n{seed}"))


def test_loras_of_sglangs_own_api_are_announced_and_a_failed_load_is_not(
    pair, operator, loras, tmp_path
):
    pair.decode.admin("/load_lora_adapter", lora_name="own", lora_path=str(loras[2]))
    assert announced(operator, pair.decode)["own"] == kvbus.fingerprint(loras[2])
    pair.decode.admin("/unload_lora_adapter", lora_name="own")
    large = shutil.copytree(loras[2], tmp_path / "large")
    config = json.loads((large / "adapter_config.json").read_text())
    (large / "adapter_config.json").write_text(json.dumps({**config, "r": 256}))
    assert "incompatible" in operator.refusal(pair.decode, control.LoadLora("large", str(large)))
    assert list(announced(operator, pair.decode)) == ["given"]


# ---- Weights ----


def test_an_update_from_a_folder_waits_for_a_request_and_never_mixes_versions(
    pair, operator, base, tuned, updating, slow_decode
):
    call = pair.post(base.prompt(10), 8)[1]
    wait_until(pair.decode.running_requests, "decode to run it")
    operator.do(pair.decode, control.UpdateWeights(str(tuned.folder), version="900"))
    assert call.json()["output_ids"] == base.tokens(10)
    with pytest.raises(RequestFailed, match="weights_version differs"):
        pair.generate(base.prompt(10))
    pair.wait_until_no_pages_are_held()
    operator.do(pair.prefill, control.UpdateWeights(str(tuned.folder), version="900"))
    answer = pair.generate(base.prompt(10), 8)
    assert (answer["output_ids"], answer["meta_info"]["cached_tokens"]) == (tuned.tokens(10), 0)
    assert answer["meta_info"]["weight_version"] == operator.version(pair.decode) == "900"
    assert json.loads(pair.decode.get("/v1/models"))["data"][0]["id"] == "tiny"


def test_an_update_from_the_data_plane_and_then_send_weights(pair, operator, tuned, nats, updating):
    with Offer("step-7", tuned.tensors, nats=nats.url):
        operator.do(pair.prefill, control.UpdateWeights(source="step-7", version="7"))
    checksum = operator.do(pair.prefill, control.CheckWeights()).replies[0].value["checksum"]
    assert "checksum is" in operator.refusal(pair.decode, control.CheckWeights(checksum))
    operator.do(pair.prefill, control.SendWeights(name_of(pair.decode)))
    operator.do(pair.decode, control.CheckWeights(checksum))
    assert operator.version(pair.decode) == "7"
    assert tuned.agrees_with(pair, 7)
    assert pair.decode.admin("/weights_checker", action="checksum").text.count(checksum)


def test_tensors_in_the_command_are_what_get_weight_returns(pair, operator, tuned, updating):
    def weight(**more):
        reply = operator.do(pair.decode, control.GetWeight(DOWN, **more)).replies[0]
        return torch.from_numpy(reply.value_as(control.Tensor).numpy())

    new = tuned.tensors[DOWN]
    operator.do(pair.decode, control.CheckWeights(action="snapshot"))
    operator.do(pair.decode, control.UpdateWeights(tensors={DOWN: control.Tensor.of(new)}))
    assert torch.equal(weight(), new)
    assert torch.equal(weight(limit=3), new[0, :3])
    differs = "CUDA" if RELEASE == "sglang-0.5.23" else "down_proj"  # which compares on a GPU only
    assert differs in operator.refusal(pair.decode, control.CheckWeights(action="compare"))
    operator.do(
        pair.decode, control.UpdateWeights(tensors={DOWN: control.Tensor.of(new * torch.nan)})
    )
    assert "NaN" in operator.refusal(pair.decode, control.CheckWeights())


def test_bad_weights_are_refused_before_any_is_written(pair, operator, base, tuned, nats, tmp_path):
    version, file = operator.version(pair.decode), tmp_path / "model.safetensors"
    misshapen = {**tuned.tensors, NORM: torch.ones(5)}
    with Offer("bad", misshapen, nats=nats.url):
        assert NORM in operator.refusal(pair.decode, control.UpdateWeights(source="bad"))
    save_file(misshapen, file)
    assert NORM in operator.refusal(pair.decode, control.UpdateWeights(str(tmp_path)))
    one = {**tuned.tensors, DOWN: torch.ones(128, 256)}
    other = {name.replace(NORM, "model.nrom.weight"): t for name, t in tuned.tensors.items()}
    for named, tensors in ((DOWN, one), ("nrom", other)):  # SGLang would narrow one, and skip one
        save_file(tensors, file)
        assert named in operator.refusal(pair.decode, control.UpdateWeights(str(tmp_path)))
    file.write_bytes((tuned.folder / file.name).read_bytes()[:-1])
    assert "can't read" in operator.refusal(pair.decode, control.UpdateWeights(str(tmp_path)))
    misnamed = {"model.nrom.weight": control.Tensor.of(torch.ones(128))}
    assert "no place" in operator.refusal(pair.decode, control.UpdateWeights(tensors=misnamed))
    assert not own_api(pair.decode, "/update_weights_from_disk", model_path=__file__)["success"]
    assert operator.version(pair.decode) == version
    assert base.agrees_with(pair, 11)


def test_a_checkpoints_draft_layers_are_passed_over(
    pair, operator, tuned, nats, tmp_path, updating
):
    drafted = {**tuned.tensors, "mtp.fc.weight": torch.ones(4)}
    save_file({**drafted, "tower.weight": torch.ones(4)}, tmp_path / "model.safetensors")
    shutil.copy(tuned.folder / "config.json", tmp_path)
    operator.do(pair.prefill, control.UpdateWeights(str(tmp_path), version="drafted"))
    with Offer("drafted", drafted, nats=nats.url):
        operator.do(pair.decode, control.UpdateWeights(source="drafted", version="drafted"))
    assert tuned.agrees_with(pair, 12)


def test_what_sglang_derives_from_a_parameter_follows_a_copy(lab):
    from sglang.srt.layers.layernorm import GemmaRMSNorm

    from kvbus.integrations.sglang.agent.data_plane import refresh_derived_weights

    model = torch.nn.Sequential(norm := GemmaRMSNorm(4))
    norm.weight.data.fill_(2)
    refresh_derived_weights(model)
    assert norm.gemma_weight.tolist() == [3] * 4


def test_scrambled_weights_are_not_served(pair, operator, updating):
    operator.do(pair.decode, control.CheckWeights(action="reset"))
    pair.prefill.admin("/weights_checker", action="reset_tensors")
    for server in pair.both:
        with pytest.raises(RequestFailed, match=r"503.*damaged"):
            server.get("/health")


def test_sglangs_own_update_sets_the_version_and_drops_the_cache(
    pair, operator, base, tuned, updating
):
    assert base.agrees_with(pair, 12)
    for server in pair.both:
        server.admin("/update_weights_from_disk", model_path=str(tuned.folder), flush_cache=False)
        assert operator.version(server) == kvbus.fingerprint(tuned.folder)
    assert cached_tokens(pair, base.prompt(12)) == [0, 0]
    assert tuned.agrees_with(pair, 12)
    pair.decode.admin("/update_weight_version", new_version="named")
    operator.do(pair.prefill, control.Set(weights_version="named"))
    assert [operator.version(server) for server in pair.both] == ["named", "named"]
    assert tuned.agrees_with(pair, 12)


def test_a_cache_that_a_paused_request_keeps_gives_no_old_kv(
    pair, operator, base, tuned, updating, slow_decode
):
    assert base.agrees_with(pair, 13)
    call = start_long_request(pair, base.prompt(14))
    pair.decode.admin("/pause_generation", mode="in_place")
    for server in pair.both:
        operator.do(server, control.UpdateWeights(str(tuned.folder), version="paused"))
    pair.decode.admin("/continue_generation")
    operator.do(pair.decode, control.Abort(all=True))
    call.text()
    assert cached_tokens(pair, base.prompt(13)) == [0, 0]
    assert tuned.agrees_with(pair, 13)


class Trainer:
    """Rank 0 of a real gloo group, which both servers join."""

    def __init__(self, pair, operator):
        from sglang.srt.model_executor.model_runner_components.weight_updater import (
            init_custom_process_group,
        )

        self.groups = {}
        for server in pair.both:
            port, name = free_port(), f"trainer-{secrets.token_hex(4)}"
            join = control.InitWeightsGroup("127.0.0.1", port, 1, 2, name, "gloo")
            joined = operator.client.submit(name_of(server), join, timeout=120)
            address = f"tcp://127.0.0.1:{port}"
            group = init_custom_process_group(
                "gloo", address, world_size=2, rank=0, group_name=name
            )
            assert joined.result().ok
            self.groups[server] = name, group

    @contextlib.contextmanager
    def sending(self, server, tensors):
        """Gives the arguments of an update, and broadcasts during the block."""
        name, group = self.groups[server]
        sent = [group.broadcast([tensor]) for tensor in tensors.values()]
        shapes = tuple(tuple(tensor.shape) for tensor in tensors.values())
        dtypes = ("float32",) * len(tensors)
        yield {"names": tuple(tensors), "dtypes": dtypes, "shapes": shapes, "group_name": name}
        for work in sent:
            work.wait()

    def by_sglangs_api(self, server, *buckets):
        server.admin("/begin_weight_update")
        for bucket in buckets:
            with self.sending(server, bucket) as arguments:
                own_api(server, "/update_weights_from_distributed", **arguments)
            with pytest.raises(RequestFailed, match=r"503.*updating"):
                server.post("/generate", {}).text()
        server.admin("/end_weight_update")


@pytest.fixture
def trainer(pair, operator, updating):
    trainer = Trainer(pair, operator)
    yield trainer
    for server, (name, _) in trainer.groups.items():
        operator.do(server, control.DestroyWeightsGroup(name))


def test_an_update_from_a_gloo_trainer(pair, operator, tuned, trainer):
    for server in pair.both:
        with trainer.sending(server, tuned.tensors) as arguments:
            operator.do(server, control.UpdateWeightsFromGroup(**arguments, version="gloo"))
        assert operator.version(server) == "gloo"
    assert tuned.agrees_with(pair, 15)

    with trainer.sending(pair.decode, {DOWN: torch.ones(128, 128), NORM: torch.ones(5)}) as bad:
        assert "mixed" in operator.refusal(pair.decode, control.UpdateWeightsFromGroup(**bad))
    assert operator.version(pair.decode) == "gloo"
    assert "damaged" in operator.section(pair.decode, "server")["reason"]


def test_unnamed_updates_through_sglangs_api_pair_only_if_they_are_the_same(
    pair, operator, base, tuned, trainer
):
    before, tensors = operator.version(pair.decode), list(tuned.tensors.items())
    trainer.by_sglangs_api(pair.prefill, dict(tensors))
    trainer.by_sglangs_api(pair.decode, dict(tensors[9:]), dict(tensors[:9]))
    assert operator.version(pair.prefill) == operator.version(pair.decode) != before
    assert tuned.agrees_with(pair, 16)

    trainer.by_sglangs_api(pair.prefill, {DOWN: base.tensors[DOWN]})
    trainer.by_sglangs_api(pair.decode, {DOWN: 2 * base.tensors[DOWN]})
    with pytest.raises(RequestFailed, match="weights_version differs"):
        pair.generate(base.prompt(16))
    pair.wait_until_no_pages_are_held()

    trainer.by_sglangs_api(pair.decode, {DOWN: base.tensors[DOWN]}, {NORM: torch.ones(5)})
    assert "damaged" in operator.section(pair.decode, "server")["reason"]


def test_sglangs_own_update_from_tensors_sets_its_version(pair, operator, tuned, updating):
    payload = base64.b64encode(pickle.dumps(list(tuned.tensors.items()))).decode()
    for server in pair.both:
        server.admin("/begin_weight_update")
        body = {"serialized_named_tensors": [payload], "weight_version": "tensors"}
        server.admin("/update_weights_from_tensor", **body)
        server.admin("/end_weight_update")
        assert operator.version(server) == "tensors"
    assert tuned.agrees_with(pair, 17)
